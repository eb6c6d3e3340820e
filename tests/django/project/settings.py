import json
import os

options = json.loads(os.environ["PROJECT_DATABASE"])
DATABASES = {
    "default": {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options},
    "other": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
}
# Ours is last, although `store` imports its actors with its models.
INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "store",
    "mainline_jobs.django",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
ROOT_URLCONF = "urls"
TIME_ZONE = "UTC"
SECRET_KEY = "only for tests"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TASKS = {
    "default": {"BACKEND": "mainline_jobs.django.backend.TaskBackend"},
    "patient": {"BACKEND": "mainline_jobs.django.backend.TaskBackend", "OPTIONS": {"max_retries": 2}},
}
