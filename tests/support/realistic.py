"""Values like those that applications store, generated from a seed."""

import base64
import json
import pickle
import random
import uuid

_SYLLABLES = [c + v for c in "bcdfghklmnprstvz" for v in ("a", "e", "i", "o", "u", "an", "er")]
_vocabulary = random.Random(0)
_WORDS = ["".join(_vocabulary.choices(_SYLLABLES, k=1 + n % 3)) for n in range(2000)]


def _word(rng):
    """As in a language, a few words are common and most are rare."""
    return _WORDS[int(len(_WORDS) ** rng.random()) - 1]


def _text(rng, words):
    return " ".join(_word(rng) for _ in range(words))


def _time(rng):
    day = f"2026-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"
    return f"{day}T{rng.randrange(24):02}:{rng.randrange(60):02}:{rng.randrange(60):02}Z"


def json_record(rng):
    first, last = _word(rng), _word(rng)
    record = {
        "id": rng.randrange(10**7),
        "name": f"{first.title()} {last.title()}",
        "email": f"{first}.{last}@example.{rng.choice(['com', 'org', 'net'])}",
        "created_at": _time(rng),
        "is_active": rng.random() < 0.9,
        "plan": rng.choice(["free", "free", "team", "enterprise"]),
        "address": {
            "street": f"{rng.randint(1, 300)} {_word(rng).title()} Street",
            "city": _word(rng).title(),
            "postcode": f"{rng.randrange(10**5):05}",
        },
        "balance": round(rng.expovariate(0.01), 2),
        "tags": [_word(rng) for _ in range(rng.randrange(6))],
    }
    return json.dumps(record).encode()


def pickled_session(rng):
    session = {
        "_auth_user_id": str(rng.randrange(10**6)),
        "_auth_user_backend": "django.contrib.auth.backends.ModelBackend",
        "csrf_token": rng.randbytes(16).hex(),
        "language": rng.choice(["en", "en", "de", "fr", "ja"]),
        "last_seen": 1_790_000_000 + rng.randrange(10**7),
        "cart": {rng.randrange(5000): rng.randint(1, 3) for _ in range(rng.randrange(5))},
    }
    return pickle.dumps(session, 5)


def html_fragment(rng):
    cards = (
        f'<li class="card card--{rng.choice(["plain", "featured"])}"'
        f' data-id="{rng.randrange(10**6)}">'
        f'<a class="card__link" href="/products/{_word(rng)}-{_word(rng)}">'
        f'<img src="/media/{rng.randbytes(6).hex()}.jpg" loading="lazy" alt="{_text(rng, 2)}"></a>'
        f'<h3 class="card__title">{_text(rng, 3).title()}</h3><p>{_text(rng, 20)}.</p>'
        f'<span class="price">${rng.randrange(200)}.{rng.choice(["00", "50", "99"])}</span></li>\n'
        for _ in range(rng.randint(3, 9))
    )
    return f'<ul class="product-grid">\n{"".join(cards)}</ul>'.encode()


def queued_job(rng):
    arguments = [[rng.randrange(10**6), _text(rng, 8)], {"retry": rng.random() < 0.5}]
    job = {
        "body": base64.b64encode(json.dumps(arguments).encode()).decode(),
        "content-type": "application/json",
        "headers": {
            "task": f"shop.tasks.{rng.choice(['send_mail', 'resize_image', 'charge'])}",
            "id": str(uuid.UUID(int=rng.getrandbits(128))),
            "eta": None,
            "retries": 0,
        },
        "enqueued_at": _time(rng),
    }
    return json.dumps(job).encode()


def noise(rng):
    return rng.randbytes(rng.randint(200, 500))


def mixed(rng):
    return rng.choice([json_record, pickled_session, html_fragment, queued_job])(rng)


def values(kind, count, seed=1):
    rng = random.Random(seed)
    return [kind(rng) for _ in range(count)]
