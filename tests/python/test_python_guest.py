"""The engine as a guest of a Python process: its memory, threads, forks and signals."""

import copy
import json
import os
import signal
import threading

import models
import pytest
from command import read_until, script

import overspill as osp

MIB = 1 << 20
ROWS = models.rows([9, 14, 6])
MEASURE = f"""
    import json, os, signal

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts deaf to it

    def status(key):
        return next(int(line.split()[1]) for line in open("/proc/self/status") if key in line)

    def resident(key="VmRSS"):
        return status(key) * 1024

    folder, rows = sys.argv[1], {ROWS}
"""


def test_importing_loads_neither_pytorch_nor_numpy(python):
    loaded = python(*script("overspill.initialize; print(*sys.modules)")).stdout.split()
    assert "overspill.engine" in loaded
    assert not {"torch", "numpy"} & set(loaded)


@pytest.mark.memory
def test_eval_gives_back_what_training_added(python):
    program = """
    trains = sys.argv[2] == "train"
    engine = (overspill.initialize if trains else overspill.init_inference)(folder, memory="1GiB")
    opened = resident()
    for _ in range(2 * trains):
        engine.train_batch(rows)
    training = resident()
    engine.eval()
    left = resident()
    engine.generate(rows, max_new_tokens=2)
    print(json.dumps([opened, training, left, resident()]))
    """
    folder = models.folder("large", "bf16")
    (opened, training, left, after), (*_, alone) = (
        python(*script(MEASURE + program), folder, mode).rows[0] for mode in ("train", "infer")
    )
    added = training - opened
    assert added > 100 * MIB
    assert left - opened <= 0.05 * added
    assert after - alone <= 0.05 * added


@pytest.mark.memory
def test_the_budget_covers_what_the_engine_adds(python, tmp_path):
    program = """
    import numpy
    ballast = b"x" * (100 << 20)
    before = resident()
    with overspill.initialize(folder, memory="40MiB", threads=2) as engine:
        engine.train_batch(rows)
        engine.resize_token_embeddings(30000)  # 40 MiB in f32, and twice that in moments
        some = engine.get_parameter("lm_head.weight", slice(9))
        engine.set_parameter("lm_head.weight", some, slice(-9, None))
        engine.train_batch(rows)
        engine.generate(rows, max_new_tokens=2)
        engine.save_pretrained(sys.argv[2])
    print(resident("VmHWM") - before)
    """
    added = python(*script(MEASURE + program), models.folder("large", "bf16"), tmp_path).rows[0]
    assert 8 * MIB < added <= 40 * MIB


@pytest.mark.memory
def test_fifty_engines_leave_nothing(python, text_model):
    program = """
    import gc, time
    gc.disable()  # an engine that is dropped must not wait for a collection
    for turn in range(55):
        engine = overspill.initialize(folder, threads=2, progress=False)
        engine.train_batch([*rows, "text"])
        list(engine.stream("text", max_new_tokens=2))
        if turn % 2:
            engine.close()
        del engine
        if turn in (4, 54):
            while status("Threads") > 1:  # the kernel counts a joined thread a while longer
                time.sleep(0.01)
            counts = [status("Threads"), len(os.listdir("/proc/self/fd"))]
            print(json.dumps([resident(), *counts]))
    """
    early, late = python(*script(MEASURE + program), text_model).rows
    assert late[1:] == early[1:]
    assert late[0] - early[0] < MIB


def test_a_closed_engine_raises(open_engine, tmp_path):
    engine = open_engine(models.folder("llama"))
    parameters = engine.named_parameters()
    with pytest.raises(osp.UsageError, match="cannot be copied"):
        copy.deepcopy(engine)
    engine.close()
    engine.close()
    engine.stop()
    assert engine.closed
    calls = {
        "train eval free_optimizer_and_scheduler parameter_shapes named_parameters plan report": [],
        "train_batch train_step evaluate generate tokenize": [ROWS],
        "save_checkpoint load_checkpoint save_pretrained": [tmp_path],
        "fit": [ROWS, tmp_path],
        "get_parameter": ["lm_head.weight"],
        "set_parameter": ["lm_head.weight", [0]],
        "resize_token_embeddings": [300],
    }
    for names, arguments in calls.items():
        for name in names.split():
            with pytest.raises(osp.UsageError, match="is closed"):
                getattr(engine, name)(*arguments)
    for iterator in (parameters, engine.stream(ROWS[0])):
        with pytest.raises(osp.UsageError, match="is closed"):
            next(iterator)


def test_a_callback_cannot_call_its_engine(open_engine):
    engine = open_engine(models.folder("llama"), max_new_tokens=2)
    expected = engine.generate(ROWS)
    for misuse in (engine.eval, engine.close):
        with pytest.raises(osp.UsageError, match="its own callback"):
            engine.generate(ROWS, on_row=lambda _, misuse=misuse: misuse())
    assert engine.generate(ROWS) == expected


def test_other_threads_run_and_may_close_but_not_call(open_engine, tmp_path):
    """The job waits in C for a pipe that this thread writes, so it must not hold the GIL."""
    os.mkfifo(pipe := tmp_path / "rows.jsonl")
    engine = open_engine(models.folder("llama"), max_steps=10**9, save_strategy="no")
    stepped, failures = threading.Event(), []

    def work():
        try:
            engine.fit(pipe, tmp_path / "tuned", callbacks=[lambda _: stepped.set()])
        except osp.OverspillError as error:
            failures.append(error)
            stepped.set()

    worker = threading.Thread(target=work)
    worker.start()
    models.write_rows(pipe, ROWS)
    stepped.wait()
    assert not failures
    with pytest.raises(osp.UsageError, match="busy in another thread"):
        engine.evaluate(ROWS)
    engine.close()
    worker.join()
    assert [type(failure) for failure in failures] == [osp.StoppedError]


def test_leaving_a_stream_frees_the_engine(open_engine, text_model):
    engine = open_engine(text_model, opener=osp.init_inference, ignore_eos=True)
    expected = engine.generate("a", max_new_tokens=200)
    for text in engine.stream("a", max_new_tokens=250):
        assert expected[0]["generated_text"].startswith(text)
        break
    assert engine.generate("a", max_new_tokens=200) == expected


def test_a_forked_child_is_refused_and_harms_nothing(python):
    program = """
    engines = [overspill.initialize(folder, threads=2) for _ in range(2)]
    for engine in engines:
        engine.train_batch(rows)
    if not os.fork():
        try:
            engine.train_batch(rows)
        except overspill.UsageError as error:
            print(json.dumps(str(error)))
        engine.close()
        print(overspill.initialize(folder).train_batch(rows))
        sys.exit()
    print(json.dumps([os.wait()[1], *(engine.train_batch(rows) for engine in engines)]))
    """
    refusal, fresh, (status, *losses) = python(
        *script(MEASURE + program), models.folder("llama")
    ).rows
    assert "does not survive a fork" in refusal
    assert status == 0
    assert losses[0] == losses[1] < fresh


def test_ctrl_c_saves_a_checkpoint_and_the_engine_goes_on(python, tmp_path):
    program = """
    engine = overspill.initialize(folder, max_steps=10**9, save_steps=10**9)
    try:
        engine.fit(rows, sys.argv[2])
    except KeyboardInterrupt:
        print(json.dumps([engine.global_steps, engine.train_step(rows).step]))
    """
    with python.start(*script(MEASURE + program), models.folder("llama"), tmp_path) as process:
        read_until(process.stderr, "training 2/")
        process.send_signal(signal.SIGINT)
        printed, notices = process.communicate()
    steps, following = json.loads(printed)
    assert (process.returncode, following) == (0, steps + 1)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == [f"checkpoint-{steps}"]
    assert "Traceback" not in notices


def test_ctrl_c_stops_generation(python):
    program = """
    engine = overspill.init_inference(folder, batch_size=1, ignore_eos=True)
    # More than the pipe holds, so the job cannot end before the test reads.
    engine.generate([[1]] * 1000, max_new_tokens=250, on_row=lambda _: print("{}" + " " * 999))
    """
    with python.start(*script(MEASURE + program), models.folder("llama")) as process:
        read_until(process.stderr, "Plan to generate")
        process.send_signal(signal.SIGINT)
        printed, notices = process.communicate()
    assert printed.count("{}") < 1000
    assert process.returncode == -signal.SIGINT
    assert notices.endswith("KeyboardInterrupt\n")
    assert "StoppedError" not in notices


def test_the_interpreter_ends_during_a_stream(python, text_model):
    program = (
        "stream = overspill.init_inference(sys.argv[1], ignore_eos=True).stream('a'); next(stream)"
    )
    assert "Traceback" not in python(*script(program), text_model).stderr


def test_a_host_with_closed_streams_prints_into_no_file(python, model, tmp_path):
    rows = models.write_rows(tmp_path / "rows.jsonl", ROWS)
    host = script("""
        import contextlib, os
        def talk(_step):
            for stream in range(3):
                with contextlib.suppress(OSError):
                    os.write(stream, b"chatter")
        with overspill.initialize(sys.argv[1], max_steps=2) as engine:
            engine.fit(sys.argv[2], sys.argv[3], callbacks=[talk])
    """)
    closed = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    python(*host, model, rows, tmp_path / "tuned", wrapper=closed)
    log = (tmp_path / "tuned/log.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in log] == [1, 2]
