import html
import re
from io import StringIO

from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from django.db import OperationalError, connection
from django.test import Client, TestCase
from django.urls import reverse
from store.jobs import write

from mainline_jobs.django.testing import SandboxMixin


class DashboardTests(SandboxMixin, TestCase):
    def setUp(self):
        super().setUp()
        self.client = Client(enforce_csrf_checks=True)
        self.staff = User.objects.create(username="staff", is_staff=True)
        self.staff.user_permissions.add(Permission.objects.get(codename="change_job"))
        self.job = write.send("<b>bold</b>").message_id

    def test_only_staff_with_a_permission_get_in(self):
        assert reverse("mainline_jobs:dashboard") == "/staff/jobs/"
        pages = ["", "jobs", "metrics", "static/page.css"]
        for page in pages:
            assert self.client.get(f"/staff/jobs/{page}").url == f"/accounts/login/?next=/staff/jobs/{page}"
        customer = User.objects.create(username="customer")
        customer.user_permissions.set(self.staff.user_permissions.all())
        for user in (customer, User.objects.create(username="intern", is_staff=True)):
            self.client.force_login(user)
            assert {self.client.get(f"/staff/jobs/{page}").status_code for page in pages} == {403}
            assert ("mainline_jobs.view_job" in self.client.get("/staff/jobs/").text) == user.is_staff
        self.client.force_login(self.staff)
        assert {self.client.get(f"/staff/jobs/{page}").status_code for page in pages} == {200}

    def test_the_permissions_model_needs_no_table(self):
        for options in ([], ["--all"]):
            call_command("dumpdata", "mainline_jobs", *options, stdout=(out := StringIO()))
            assert out.getvalue().strip() == "[]"

    def test_a_change_needs_the_pages_own_token(self):
        self.client.force_login(self.staff)
        page = self.client.get(f"/staff/jobs/jobs/{self.job}").text
        assert "&lt;b&gt;bold" in page
        assert 'href="/staff/jobs/static/page.css' in page
        address, form = form_in(page, "Cancel")
        assert self.client.post(address, form | {"csrf_token": "another"}).status_code == 403
        assert self.jobs.assert_sent(write).state == "ready"
        assert "Cancelled 1 job" in self.client.post(address, form, follow=True).text
        assert self.jobs.assert_sent(write).state == "cancelled"

    def test_a_button_says_that_nothing_was_done_after_the_session_or_without_the_database(self):
        self.client.force_login(self.staff)
        address, form = form_in(self.client.get(f"/staff/jobs/jobs/{self.job}").text, "Cancel")

        def refuse(*statement):
            raise OperationalError("no answer from db.internal")

        with connection.execute_wrapper(refuse), self.assertLogs("mainline_jobs.django"):
            page, lost = self.client.get("/staff/jobs/"), self.client.post(address, form)
        assert (page.status_code, lost.status_code) == (503, 503)
        assert 'http-equiv="refresh"' in page.text
        assert "db.internal" not in page.text
        assert self.client.get("/staff/jobs/").status_code == 200

        self.client.logout()
        ended = self.client.post(address, form, headers={"Referer": "/staff/jobs/jobs"})
        assert 'href="/accounts/login/?next=/staff/jobs/jobs"' in ended.text
        self.client.force_login(self.staff)
        for answer in (lost, ended, self.client.get(address)):
            assert "<h1>Nothing was done</h1>" in answer.text
        assert self.jobs.assert_sent(write).state == "ready"

    def test_advice_goes_through_manage_py(self):
        self.client.force_login(self.staff)
        for page in ("workers", f"jobs/{self.job}"):
            text = self.client.get(f"/staff/jobs/{page}").text
            assert "<code>python manage.py jobs worker" in text
            assert "--app" not in text

    async def test_it_works_under_asgi(self):
        await self.async_client.aforce_login(self.staff)
        assert "write" in (await self.async_client.get("/staff/jobs/jobs?state=ready")).text


def form_in(page, button):
    [form] = [form for form in re.findall(r"<form.*?</form>", page, re.S) if f">{button}" in form]
    fields = re.findall(r'name="(\w+)" value="(.*?)"', form)
    return re.search(r'action="(.*?)"', form)[1], {name: html.unescape(value) for name, value in fields}
