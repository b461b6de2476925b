from lightning_resilience._util.console import say


def test_text_from_a_job_cannot_drive_the_terminal_or_lose_the_prefix(capsys):
    say("one\x1b[2J\rtwo\nthree")
    assert capsys.readouterr().err == "[resilience] one\\x1b[2J\\rtwo\n[resilience] three\n"
