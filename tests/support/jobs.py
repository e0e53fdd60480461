"""What the Celery and RQ workers of the tests run."""

from celery import Celery

app = Celery("jobs")


def add(first, second):
    return first + second


def total(numbers):
    return sum(numbers)


def fail():
    raise ValueError("as planned")


def register(celery):
    return [celery.task(job, name=job.__name__, shared=False) for job in (add, total, fail)]


register(app)
