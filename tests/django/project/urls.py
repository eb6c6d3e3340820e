from django.db import transaction
from django.http import HttpResponse
from django.urls import include, path
from store.jobs import write


def send(request, text):
    write.send(text)
    if text == "fail":
        raise KeyError(text)
    return HttpResponse()


@transaction.non_atomic_requests
async def asend(request, text):
    await write.asend(text)
    return HttpResponse()


urlpatterns = [
    path("send/<text>", send),
    path("asend/<text>", asend),
    path("staff/jobs/", include("mainline_jobs.django.urls")),
]
