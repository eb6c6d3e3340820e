from django.db import models


class Line(models.Model):
    text = models.TextField(unique=True)

    def __str__(self):
        return self.text


from store import jobs  # noqa: E402, F401
