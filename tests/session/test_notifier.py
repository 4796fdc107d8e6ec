import io
import re
import socket
import zipfile
from types import SimpleNamespace

import pytest

import raytrain as rt
from raytrain.jobfile.bundle import CodeBundle
from raytrain.session import notifier
from raytrain.trackers.webhook import Undelivered, post
from tests.session.stand_in import job
from tests.webhooks import webhook  # noqa: F401

# ruff: noqa: F811


def watching(*overrides):
    clock, sent = SimpleNamespace(now=0.0), []
    clock.monotonic = lambda: clock.now
    return notifier.Notifier(job("/unused", 2, *overrides), sent.append, clock), clock, sent


def crash(number):
    return {"id": number, "kind": "crash", "rank": 1, "step": number, "cause": "SIGKILL"}


def test_the_rate_is_limited_but_the_end_is_always_told():
    told, clock, sent = watching("notify.max_per_hour=2")
    for number in (1, 1, 2, 3, 4):
        told.event("incident", crash(number))
    assert sent == [f"p/g/run: Incident: crash at step {n}, rank 1. SIGKILL" for n in (1, 2)]
    clock.now = 3600
    for number in (5, 6, 7):
        told.event("incident", crash(number))
    told.end("failed", "Too many.", {})
    assert len(sent) == 5 and "not sent: 2 messages" in sent[2]
    assert sent[4].startswith("p/g/run: Failed: Too many.") and "not sent: 1 message." in sent[4]


def test_each_long_wait_is_told_once_and_redone_steps_are_no_progress():
    told, clock, sent = watching()

    def after(minutes, step):
        clock.now += 60 * minutes
        told.review(step)
        return [sent.pop(0).removeprefix("p/g/run: ") for _ in range(len(sent))]

    told.event("waiting", {"message": "0 of 2 hosts."})
    assert after(14, 0) == []
    told.event("waiting", {"message": "1 of 2 hosts."})
    assert after(1, 0) == ["No nodes for 15 min 0 s. 1 of 2 hosts."]
    assert after(60, 0) == []
    told.event("attempt", {})
    assert after(1, 0) == after(1, 9) == after(10, 5) == after(10, 9) == []
    told.event("storage_wait", {"reason": "S3 is down."})
    assert after(10, 9) == ["No progress for 30 min 0 s, since step 9. S3 is down."]
    assert after(60, 9) == after(1, 10) == [] and len(after(30, 10)) == 1


def test_only_the_chosen_events_are_sent():
    told, clock, sent = watching("notify.events=[no_progress]")
    told.event("incident", crash(1))
    told.event("waiting", {"message": "0 of 2 hosts."})
    clock.now = 1800
    told.review(0)
    told.end("finished", "Finished.", {})
    assert sent == ["p/g/run: No progress for 30 min 0 s, since step 0. 0 of 2 hosts."]


def test_a_users_text_reads_the_same_and_is_no_mention_or_link(webhook):
    text = "<!channel> <@U1> @everyone #general <http://a.example|x> [x](//b.example) www.c.example"
    post(webhook.url, text := f"{text} mailto:me@d.example & 0.25")
    (body,) = webhook.bodies
    assert webhook.texts == [text] and body["mrkdwn"] is body["link_names"] is False
    assert not re.search(r"[<>]|[@#]\w|://|\]\(|\.example|mailto:m", body["text"])


def test_errors_do_not_quote_the_url(webhook):
    webhook.statuses = [404, 503]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{closed.getsockname()[1]}/{webhook.secret}"
        malformed = f"http://127.0.0.1:x/{webhook.secret}"
        for url, may_pass in [(webhook.url, 0), (webhook.url, 1), (dead, 1), (malformed, 0)]:
            with pytest.raises(Undelivered) as raised:
                post(url, "text")
            assert raised.value.may_pass == may_pass and "s3cr3t" not in str(raised.value)
    with pytest.raises(rt.ConfigError, match="must be an http") as raised:
        job("/unused", 2, f"notify.webhook=hooks.example/{webhook.secret}")
    assert "s3cr3t" not in str(raised.value)


def test_a_failure_is_sent_through_a_passing_fault(run_job, webhook, tmp_path, monkeypatch):
    def fail(step):
        if step == 2:
            raise rt.RunFailed(f"Cannot call {webhook.url} now.")

    config = job(tmp_path, 4, "notify.webhook=$HOOK")
    with pytest.raises(rt.ConfigError, match="HOOK is not set"):
        run_job(config)
    monkeypatch.setenv("HOOK", webhook.url)
    webhook.statuses = [500]
    with pytest.raises(rt.RunFailed):
        run_job(config, at=fail)
    assert webhook.texts == ["p/g/run: Failed: Cannot call *** now.\nloss 1"]
    assert not any(b"s3cr3t" in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())


def test_a_webhook_that_hangs_holds_up_no_step(run_job, webhook, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(notifier, "CLOSING_SECONDS", 0.05)
    webhook.statuses = [None]
    assert run_job(job(tmp_path, 2, f"notify.webhook={webhook.url}")).step == 2
    assert "was not sent: it did not answer in time" in capsys.readouterr().out


def test_the_stored_code_lacks_the_url():
    code = CodeBundle({}, {"/job.py": b"HOOK = 'https://hooks.example/abc'\n"})
    archive = zipfile.ZipFile(io.BytesIO(code.archive("https://hooks.example/abc")))
    assert archive.read("job.py") == b"HOOK = '<redacted>'\n"
