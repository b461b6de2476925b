"""`barrier`, `run_on_rank_zero`, `rank_zero_first` and `prepare_data`, in and around Trainer calls."""

import pytest

IMPORTS = """
from lightning_resilience import BarrierError, barrier, rank_zero_first, run_on_rank_zero
from lightning_resilience.comm import rendezvous
def in_fit(action, step=8, **arguments):
    return fit(callbacks=[At("on_train_batch_start", lambda trainer: action(), step=step)], **arguments)
"""
TWO_HOSTS = {"use": "callback", "launcher": "hosts", "hosts": [0, 0, 1, 1], "ranks": 4}
LAUNCHES = {
    "agent": {},
    "torchrun": {"launcher": "torchrun"},
    "Lightning's launcher": {"use": "callback"},
    "no plugin": {"use": "stock"},
    "one process": {"use": "callback", "ranks": 1},
    "two hosts": TWO_HOSTS,
}


def values(run, event):
    return [[found["value"] for found in run.events(event, rank)] for rank in range(run.ranks)]


@pytest.mark.parametrize("launch", LAUNCHES)
def test_all_three_work_before_in_and_after_fit(job, launch):
    script = """
def compute(when, scale):
    record("ran", when, "LOCAL_RANK" in os.environ)
    more = np.eye(2), np.float32(2), {1}
    return {"when": when, "big": torch.arange(2_500_000.0) * scale, "path": FOLDER, "more": more}
def fill_cache(when):
    hit = (FOLDER / when).exists()
    time.sleep(0.2)
    (FOLDER / when).touch()
    return hit
def use_all(when):
    barrier("again and again")
    got = run_on_rank_zero(compute, when, scale=2)
    array, scalar, numbers = got["more"]
    more = [array.sum(), type(scalar).__name__, [*numbers]]
    record("got", value=[got["when"], got["big"][-1].item(), got["path"] == FOLDER, *more])
    record("hit", when, rank_zero_first(fill_cache, when))
    barrier("again and again")
if "LOCAL_RANK" in os.environ or SETTINGS["use"] != "strategy":
    use_all("before")
in_fit(lambda: use_all("in"))
use_all("after")
"""
    run = job(IMPORTS + script, **LAUNCHES[launch]).run()
    assert (set(run.statuses), run.said) == ({0}, "")
    assert [(event["rank"], event["at"]) for event in run.events("ran", None)] == [
        (0, "before"),
        (0, "in"),
        (0, "after"),
    ]
    expected = [[when, 4_999_998, True, 2, "float32", [1]] for when in ("before", "in", "after")]
    assert values(run, "got") == [expected] * run.ranks
    assert values(run, "hit") == [[False] * 3] + [[True] * 3] * (run.ranks - 1)
    assert not list(run.folder.glob("scratch/*/*"))


def test_work_per_node_gives_each_host_its_own_result(job):
    script = """
def fill_host_cache():
    marker = Path(os.environ["LIGHTNING_RESILIENCE_SCRATCH"]).with_suffix(f".{len(calls)}")
    hit = marker.exists()
    time.sleep(0.2)
    marker.touch()
    calls.append(hit)
def work():
    worker = run_on_rank_zero(lambda: RANK, per_node=True)
    rank_zero_first(fill_host_cache)
    rank_zero_first(fill_host_cache, per_node=True)
    record("got", value=[worker, *calls])
calls = []
in_fit(work)
"""
    run = job(IMPORTS + script, **TWO_HOSTS).run()
    assert values(run, "got") == [[[0, False, False]], [[0, True, True]], [[2, False, False]], [[2, True, True]]]


@pytest.mark.parametrize("launch", ["agent", "Lightning's launcher"])
def test_an_error_on_rank_zero_is_raised_on_every_rank_with_its_class_and_traceback(job, launch):
    script = """
class NoLicence(KeyError):
    def __init__(self, product, seats):
        super().__init__(product)
def compile_kernels():
    raise NoLicence("nvcc", 3)
def attempts():
    for call, function, kind in [
        (run_on_rank_zero, compile_kernels, NoLicence),
        (rank_zero_first, compile_kernels, NoLicence),
        (run_on_rank_zero, lambda: nn.ReLU(), TypeError),
    ]:
        try:
            call(function)
        except kind as error:
            record("caught", value=str(error))
if "LOCAL_RANK" in os.environ or SETTINGS["use"] != "strategy":
    attempts()
in_fit(attempts)
"""
    run = job(IMPORTS + script, **LAUNCHES[launch]).run()
    on_zero, on_one = values(run, "caught")
    assert (run.status, run.incidents, len(on_zero), len(on_one)) == (0, [], 6, 6)
    assert all('raise NoLicence("nvcc", 3)' in text for text in on_one[:2] + on_one[3:5])
    assert "holds a ReLU, which can't be sent to other ranks" in on_one[5]


@pytest.mark.parametrize(
    ("trouble", "kind", "line"),
    [
        ("os.kill(os.getpid(), 9)", "killed", None),
        ("time.sleep(600)", "hang", "sleep(600)"),
        ("1 / 0", "exception", "1 / 0"),
    ],
)
@pytest.mark.parametrize("place", ["run_on_rank_zero", "prepare_data"])
def test_trouble_in_work_on_rank_zero_is_blamed_on_it_and_survived(job, place, trouble, kind, line):
    script = f"""
def work():
    if first_time():
        {trouble}
class Model(Toy):
    def prepare_data(self):
        run_on_rank_zero(work)  # on rank 0 alone, where it must not wait
{"in_fit(lambda: run_on_rank_zero(work))" if place == "run_on_rank_zero" else "fit(Model)"}
"""
    run = job(IMPORTS + script, ranks=3, timeouts={"rank_zero": 3}).run()
    assert (run.status, run.verdicts, run.incidents[0]["phase"], run.batches_redone) == (
        0,
        [(kind, [0])],
        "rank_zero",
        0,
    )
    assert line is None or line in run.incidents[0]["line"]


def test_slow_work_and_late_ranks_do_not_run_into_the_step_deadline(job, unbroken):
    script = """
rendezvous.REMINDER_INTERVAL = 1.0
def slow():
    run_on_rank_zero(time.sleep, 3)
    with phase("my own"):
        time.sleep(3 * (RANK == 2))
    barrier("ready")
in_fit(slow)
"""
    run = job(IMPORTS + script, ranks=3, timeouts={"train_step": 2}).run()
    assert (run.status, run.attempts, run.incidents) == (0, 1, [])
    assert run.said.count("barrier('ready'): still waiting for rank 2 after 1 s (the limit is 1800 s)") == 1


@pytest.mark.parametrize("absent", [0, 3])
def test_a_barrier_names_the_missing_ranks_at_its_limit_and_can_be_tried_again(job, absent):
    script = f"""
def meet():
    if RANK == {absent}:
        gate()
    else:
        try:
            barrier("ready", timeout=1)
        except BarrierError as error:
            record("caught", value=str(error))
    barrier("ready")
in_fit(meet)
"""
    run = job(IMPORTS + script, **TWO_HOSTS).start().wait_for("caught", 3, rank=None)
    run.open_gate()
    assert run.wait().statuses == [0] * 4
    (message,) = {event["value"] for event in run.events("caught", None)}
    assert message.startswith(f"barrier('ready'): rank {absent} did not arrive within 1 s")


def test_an_unhandled_barrier_timeout_blames_the_absent_rank(job):
    script = """
def meet():
    if RANK == 1 and first_time():
        time.sleep(600)
    barrier("ready", timeout=2)
in_fit(meet)
"""
    run = job(IMPORTS + script).run()
    assert (run.status, run.verdicts) == (0, [("exception", [1])])
    assert "time.sleep(600)" in run.incidents[0]["line"]


def test_ranks_at_different_barriers_all_get_both_names(job):
    script = """
def meet():
    try:
        barrier("load" if RANK else "save")
    except BarrierError as error:
        record("caught", value=str(error))
    barrier("both")
in_fit(meet)
"""
    run = job(IMPORTS + script).run()
    (first,), (second,) = values(run, "caught")
    assert first == second and "rank 0 at barrier('save'); rank 1 at barrier('load')" in first
    assert run.status == 0


def test_a_barrier_in_a_loop_holds_each_time_grows_nothing_and_works_after_a_restart(job):
    script = """
def files():
    return sum(not path.name.startswith(".") for path in (FOLDER / "scratch").rglob("*"))
def loop():
    for turn in range(40):
        (FOLDER / f"turn-{RANK}").write_text("x" * turn)
        barrier("turn")
        assert len((FOLDER / f"turn-{1 - RANK}").read_text()) == turn
        if turn in (1, 39):
            record("files", value=files())
        barrier("turn")
        if turn == 20 and RANK == 1 and first_time():
            os.kill(os.getpid(), 9)
if "LOCAL_RANK" in os.environ:
    barrier("turn")
in_fit(loop)
"""
    run = job(IMPORTS + script, launcher="torchrun").run()
    assert (run.status, run.verdicts) == (0, [("killed", [1])])
    assert values(run, "files")[0][-2] == values(run, "files")[0][-1]


def test_a_barrier_gets_through_broken_connections_to_the_store(job):
    script = """
import psutil, socket
def break_connections():
    for connection in psutil.Process().net_connections():
        if connection.raddr and connection.raddr.port == int(os.environ["MASTER_PORT"]):
            with socket.socket(fileno=os.dup(connection.fd)) as copy:
                copy.shutdown(socket.SHUT_RDWR)
            record("broke")
def meet():
    for turn in range(3):
        break_connections()
        barrier("ready", timeout=60)
        record("got", value=run_on_rank_zero(lambda: turn))
in_fit(meet)
"""
    run = job(IMPORTS + script, use="callback", launcher="hosts", hosts=[0, 1]).run()
    assert (run.statuses, values(run, "got")) == ([0, 0], [[0, 1, 2]] * 2)
    assert len(run.events("broke", 1)) >= 3


def test_before_fit_the_death_of_the_working_rank_is_noticed(job):
    script = "barrier('here')\nrun_on_rank_zero(os.kill, os.getpid(), 9)"
    run = job(IMPORTS + script, launcher="hosts").run()
    assert run.statuses == [-9, 1]
    assert "run_on_rank_zero(kill): rank 0 exited" in run.output


def test_rank_zero_first_retries_a_librarys_network_errors(job, web):
    web.plan = [503, "reset"]
    script = f"""
import urllib.request
def from_pretrained(name):
    path = FOLDER / name
    if not path.exists():
        path.write_bytes(urllib.request.urlopen("{web.url}").read())
    return path.stat().st_size
record("got", value=rank_zero_first(from_pretrained, name="weights"))
"""
    run = job(IMPORTS + script, launcher="torchrun", ranks=3).run()
    assert (run.status, len(web.requests), values(run, "got")) == (0, 3, [[len(web.body)]] * 3)
    assert "rank_zero_first(from_pretrained) failed (HTTP 503); trying again" in run.said


def test_the_first_barrier_before_fit_can_be_tried_again(job):
    script = """
if RANK == 1:
    gate()
if RANK == 2:
    try:
        barrier("ready", timeout=0.5)
    except BarrierError as error:
        record("caught", value=str(error))
        gate("again")
barrier("ready")
record("passed")
"""
    run = job(IMPORTS + script, launcher="torchrun", ranks=3).start().wait_for("caught", rank=2)
    run.open_gate()
    run.wait_until(lambda: list(run.folder.glob("scratch/0/*/arrival.1"))).open_gate("again")
    assert (run.wait().status, len(run.events("passed", None))) == (0, 3)
    assert "rank 1 did not arrive" in run.events("caught", 2)[0]["value"]


def test_a_call_on_one_rank_alone_is_an_error_once_the_others_are_stuck(job):
    script = "in_fit(lambda: RANK == 0 and run_on_rank_zero(time.time))"
    run = job(IMPORTS + script, use="callback").run()
    assert (run.status, run.verdicts) == (1, [("exception", [0])])
    assert "rank 1 went on to a collective instead" in run.incidents[0]["summary"]


def test_prepare_data_is_on_its_own_without_the_callback_too(job):
    script = """
class Model(Toy):
    def prepare_data(self):
        record("got", value=rank_zero_first(lambda: 7))
fit(Model)
"""
    run = job(IMPORTS + script, use="stock").run()
    assert (run.status, values(run, "got")) == (0, [[7], []])
