"""Log lines about a script name its tenant, db and user."""

import re

from support.processes import wait_until


def test_redis_log_names_the_caller(server, shop):
    shop("SELECT 2"), shop("EVAL", "redis.log(redis.LOG_WARNING, 'hi')", 0)
    assert re.search(r'says "hi" for client \d+ \(tenant=shop db=2 user=shop\)', server.log())


def test_a_slow_script_is_named_with_its_caller(server, host, shop):
    host("CONFIG SET busy-reply-threshold 10")
    shop.send("EVAL", "while true do end", 0)
    wait_until(lambda: "(tenant=shop db=0 user=shop) is slow" in server.log())
    wait_until(lambda: host("SCRIPT KILL") == "OK")
