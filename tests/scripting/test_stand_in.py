"""The thread that gives the pulses while a script is stuck."""

import threading

from support.processes import wait_until


def test_a_script_that_comes_back_waits_for_the_stand_in_and_obeys_its_kill(lua):
    may_go_on = threading.Event()
    replies = []
    body = "redis.log(redis.LOG_WARNING, 'stuck') return redis.call('set', 'k', 'v')"
    script = threading.Thread(target=lambda: replies.append(lua(body, time_limit=0.0)))

    def pulse(is_stuck):
        if is_stuck:
            lua.sandbox.used_memory()  # It must not wait for the Lua state.
            may_go_on.set()
            script.join(0.05)
            assert script.is_alive()
        return is_stuck

    lua.pulse = pulse
    lua.caller = lambda: str(may_go_on.wait(30))  # As in a library function, no hook fires.
    assert not lua.sandbox.stand_in()
    script.start()
    wait_until(lua.sandbox.stand_in)
    script.join()
    assert b"killed by user" in replies[0] and not lua.commands
    assert not lua.sandbox.stand_in()
