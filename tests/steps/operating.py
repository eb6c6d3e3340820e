"""Asking about a job, and acting on it, as an operator does."""

import html
import json
import re
import shlex

from click.testing import CliRunner

from mainline_jobs.cli import main
from mainline_jobs.web.app import build


class Operator:
    def __init__(self, url, database):
        self._url = url
        self.site = build(database, None, None, "river").test_client()

    def __call__(self, *words):
        return CliRunner().invoke(main, words, env={"DATABASE_URL": self._url}, catch_exceptions=False)

    def json(self, *words):
        return json.loads(self(*words, "--json").output)

    def steps(self, id):
        return self.json("show", id)["course"]["steps"]

    def follow(self, fix):
        """Run the first command in a piece of advice."""
        return self(*shlex.split(fix.split("`")[1])[1:])

    def page(self, path):
        return html.unescape(self.site.get(path).text)

    def form(self, path, action):
        form = self.site.get(path).text.partition(f'action="{action}"')[2].partition("</form>")[0]
        return {
            name: html.unescape(value) for name, value in re.findall(r'name="(\w+)" value="([^"]*)"', form)
        }

    def submit(self, action, fields):
        """Returns the notice on the page that follows."""
        page = self.site.post(action, data=fields, follow_redirects=True).text
        return html.unescape(re.search(r'class="notice[^>]*>(.*?)</p>', page)[1])
