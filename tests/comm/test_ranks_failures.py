"""One rank's failure ends the job with its error, and hosts need share no files."""

import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys

import chats
import models
import parity
import pytest
import recipes
from command import errors_in, read_until, script

ROWS = models.rows([30, 7, 33, 65, 2, 20, 41, 18])
LONG_RUN = {"max_steps": 100000, "per_device_train_batch_size": 2, "threads": 1}


@pytest.fixture
def data(tmp_path):
    return models.write_rows(tmp_path / "rows.jsonl", ROWS)


def start_long_run(on, ranks, data, scratch, **flags):
    """Each rank leaves its process id in `scratch`."""
    command = on(ranks, each=f"echo $$ >{scratch}/pid$RANK")
    flags |= LONG_RUN | {"data": data, "output_dir": scratch / "out"}
    return command.start("train", models.folder("llama"), **flags)


def assert_resumes(on, folder, data, output, **flags):
    flags = LONG_RUN | {"data": data, "output_dir": output, "resume": True} | flags
    with on(2).start("train", folder, **flags) as job:
        read_until(job.stderr, "Going on from")
        read_until(job.stderr, "step ")
        job.terminate()


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_ends_the_job_and_spares_the_checkpoint(on, data, tmp_path, victim):
    folder, output = models.folder("llama"), tmp_path / "out"
    with start_long_run(on, 3, data, tmp_path, save_steps=2) as job:
        read_until(job.stderr, "checkpoint-4")
        os.kill(int((tmp_path / f"pid{victim}").read_text()), signal.SIGKILL)
        assert f"rank {victim}" in job.stderr.read()
        assert job.wait() not in (0, 124)
    assert_resumes(on, folder, data, output)


@pytest.mark.quick
def test_a_request_to_one_rank_stops_all_and_saves(on, data, tmp_path):
    folder, output = models.folder("llama"), tmp_path / "out"
    with start_long_run(on, 2, data, tmp_path) as job:
        read_until(job.stderr, "step 2/")
        os.kill(int((tmp_path / "pid1").read_text()), signal.SIGTERM)
        assert "go on with --resume" in job.stderr.read()
        assert job.wait() == 1
    assert_resumes(on, folder, data, output)


def test_no_room_for_one_ranks_spill_files(on, data, tmp_path):
    ranks = on(3, each='[ $RANK != 2 ] || set -- prlimit --fsize=6000000 "$@"')
    config = json.dumps({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}})
    flags = {"data": data, "output_dir": tmp_path / "out", "deepspeed": config} | LONG_RUN
    (error,) = errors_in(ranks("train", models.folder("large"), status=1, **flags).stderr)
    assert error.startswith("overspill: rank 2: ")
    assert "File too large" in error


def test_no_room_for_a_checkpoint_spares_the_one_before(on, data, tmp_path):
    folder, output = models.folder("llama"), tmp_path / "out"
    with start_long_run(on, 2, data, tmp_path, save_steps=2) as job:
        read_until(job.stderr, "checkpoint-2")
        leader = (tmp_path / "pid0").read_text().strip()
        subprocess.run(["prlimit", "--pid", leader, "--fsize=300000"], check=True)
        (error,) = errors_in(job.stderr.read())
        assert "File too large" in error
        assert job.wait() == 1
    assert not list(output.glob("*.partial"))
    assert_resumes(on, folder, data, output)


def own_copies(folder, scratch, ranks):
    """Each rank finds `model` in a working folder of its own."""
    for rank in range(ranks):
        shutil.copytree(folder, scratch / f"host{rank}/model")
    return f"cd {scratch}/host$RANK"


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("train", {"lora_rank": 2, "zero_stage": 3}),
        ("generate", {"tensor_parallel": True}),
        ("generate", {}),
    ],
)
def test_a_read_that_fails_within_a_pass(paced_on, data, tmp_path, command, flags):
    deep = models.folder("llama", num_hidden_layers=6)  # more tiles than slots, so reads go on
    damage = '[ $RANK != 1 ] || export BEFORE_PASS="3 truncate -s 4096 model/model.safetensors"'
    ranks = paced_on(3, each=f"{own_copies(deep, tmp_path, 3)}\n{damage}")
    config = json.dumps({"zero_optimization": {"offload_param": {"device": "nvme"}}})
    if command == "train":
        flags = flags | LONG_RUN | {"data": data, "output_dir": tmp_path / "out"}
    else:
        flags = flags | {"batch_size": 2, "max_new_tokens": 5, "ignore_eos": True}
    prompts = [] if command == "train" else ["--input", data]
    result = ranks(command, "model", *prompts, deepspeed=config, status=1, **flags)
    (error,) = errors_in(result.stderr)
    assert error.startswith("overspill: rank 1: ")
    assert "model.safetensors" in error
    assert "NaN" not in result.stdout


def test_hosts_with_different_files_are_refused(on, data, tmp_path):
    ranks = on(2, each=own_copies(models.folder("llama"), tmp_path, 2))

    def complaint():
        output = tmp_path / "out"
        (error,) = errors_in(
            ranks("train", "./model", data=data, output_dir=output, status=1).stderr
        )
        assert not output.exists()
        return error

    other = models.folder("llama", "bf16") / "model.safetensors"
    shutil.copy(other, tmp_path / "host1/model")
    assert "ranks 0 and 1 differ in the model" in complaint()
    shutil.rmtree(tmp_path / "host1/model")
    assert complaint().startswith("overspill: rank 1: ")


def test_hosts_that_would_generate_differently_are_refused(on, data, tmp_path):
    ranks = on(2, each=own_copies(models.folder("llama", vocab_size=258), tmp_path, 2))

    def complaint():
        result = ranks("generate", "model", "--input", data, status=1, tensor_parallel=True)
        assert not result.stdout
        return errors_in(result.stderr)[0]

    data.write_text('{"input_ids": [5, 6]}\n' * 2)
    (tmp_path / "host0/model/generation_config.json").write_text('{"do_sample": true}')
    assert "ranks 0 and 1 differ in their generation settings" in complaint()
    chats.write_tokenizer(tmp_path / "host0/model", "{{ messages[0].content }}")
    assert "ranks 0 and 1 differ in the tokenizer" in complaint()


def test_hosts_with_different_drafts_are_refused(on, data, tmp_path):
    folder = models.folder("llama")
    ranks = on(2, each=own_copies(folder, tmp_path, 2))
    shutil.copy(models.folder("llama", "bf16") / "model.safetensors", tmp_path / "host1/model")
    flags = {"draft": "./model", "tensor_parallel": True, "max_new_tokens": 2}
    (error,) = errors_in(ranks("generate", folder, "--input", data, status=1, **flags).stderr)
    assert "--draft ./model: ranks 0 and 1 differ in the model" in error


TRAIN_A_BATCH = """
import overspill
with overspill.initialize("model", progress=False) as engine:
    engine.train_batch([{"text": "ab"}])
"""


def test_tokenizers_of_one_size_are_told_apart(on, tmp_path):
    ranks = on(2, each=own_copies(models.folder("llama", vocab_size=258), tmp_path, 2))
    for rank in range(2):
        chats.write_tokenizer(tmp_path / f"host{rank}/model", "{{ messages[0].content }}")
    path = tmp_path / "host1/model/tokenizer.json"
    tokenizer = json.loads(path.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(tokenizer))
    complaint = "ranks 0 and 1 differ in the tokenizer"
    assert complaint in ranks("generate", "model", prompt="ab", max_new_tokens=2, status=1).stderr
    python = dataclasses.replace(ranks, program=sys.executable)
    assert complaint in python("-c", TRAIN_A_BATCH, status=1).stderr


def test_ranks_that_would_score_in_different_types_are_refused(on, data):
    ranks = on(2, each='[ $RANK = 0 ] || set -- "$@" --dtype bf16')
    result = ranks("eval", models.folder("llama"), data=data, zero_stage=3, status=1)
    assert "ranks 0 and 1 differ in their types" in result.stderr


def test_a_chat_that_cannot_start_ends(on, tmp_path):
    shutil.copy(models.folder("llama", vocab_size=258) / "config.json", tmp_path)
    chats.write_tokenizer(tmp_path, "{{ messages[-1].content }}")
    (error,) = errors_in(on(2)("chat", tmp_path, input="Hello\n", status=1).stderr)
    assert "holds no weights" in error


FOLDER_ON_RANK_0 = """
import os, sys, overspill
model, data, output = sys.argv[1:]
with overspill.initialize(model, progress=False) as engine:
    try:
        engine.fit(data, output if os.environ["OMPI_COMM_WORLD_RANK"] == "0" else None)
    except overspill.UsageError as error:
        print(error)
"""


def test_a_call_that_one_rank_refuses_fails_on_all(on, data, tmp_path):
    python = dataclasses.replace(on(2), program=sys.executable)
    said = python("-c", FOLDER_ON_RANK_0, models.folder("llama"), data, tmp_path / "out").stdout
    assert said.count("rank 1: training needs an output folder") == 2


def test_checkpoints_on_the_wrong_host_are_noticed(on, data, tmp_path):
    ranks = on(2, each=own_copies(models.folder("llama"), tmp_path, 2))
    flags = {"data": data, "output_dir": "out", "max_steps": 2, "save_steps": 1, "resume": True}
    ranks("train", "model", **flags)
    assert not (tmp_path / "host1/out").exists()
    os.rename(tmp_path / "host0/out", tmp_path / "host1/out")
    (error,) = errors_in(ranks("train", "model", status=1, **flags).stderr)
    assert "rank 1 sees out/checkpoint-2 and rank 0 does not" in error


@pytest.mark.quick
def test_ranks_with_different_flags_are_refused(on, data, tmp_path):
    ranks = on(2, each='set -- "$@" --seed $RANK')
    result = ranks("train", models.folder("llama"), data=data, output_dir=tmp_path / "o", status=1)
    assert "ranks 0 and 1 differ in their training settings" in result.stderr


def test_refusals_on_rank_0_come_once(on, data, tmp_path):
    folder = models.folder("llama")
    bad = tmp_path / "bad.jsonl"
    bad.write_text(data.read_text() + "{\n")
    for flags, status, words in [
        ({"data": bad}, 1, "bad.jsonl:9"),
        ({"data": data, "memory": "8MiB"}, 1, "would do"),
        ({"data": data, "report": data}, 2, "which is also --data"),
        ({"data": data, "ranks": 4}, 2, "--ranks is 4, but 3 were started"),
    ]:
        (error,) = errors_in(on(3)("eval", folder, status=status, **flags).stderr)
        assert words in error


def test_a_build_without_mpi_says_so(overspill, data, tmp_path):
    alone = type(overspill)(shutil.copy(overspill.program, tmp_path), overspill.cache)
    launched = {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 2}
    folder = models.folder("llama")
    assert "a build with MPI" in alone("eval", folder, data=data, env=launched, status=2).stderr
    assert alone("eval", folder, data=data, env=launched, ranks=1).rows


def test_the_processes_of_torchrun_are_refused(overspill, data):
    folder = models.folder("llama")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun += ["--no-python", "--nproc-per-node=2"]
    result = overspill("eval", folder, data=data, wrapper=torchrun, status=1)
    assert not result.stdout
    assert "mpirun -n 2 instead, or give --ranks 1" in result.stderr


@pytest.mark.parametrize("outer", [{}, {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 2}])
def test_a_process_of_a_torch_launcher_can_work_alone(overspill, python, data, outer):
    folder, launched = models.folder("llama"), {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 4} | outer
    assert "mpirun -n 4" in overspill("eval", folder, data=data, env=launched, status=2).stderr
    opening = script("overspill.initialize(sys.argv[1])")
    assert "UsageError: WORLD_SIZE is 4" in python(*opening, folder, env=launched, status=1).stderr
    assert overspill("eval", folder, data=data, env=launched, ranks=1).rows


def test_torchs_variables_may_describe_the_job(overspill, on, data):
    folder = models.folder("llama")
    (alone,) = overspill("eval", folder, data=data, env={"RANK": 0, "WORLD_SIZE": 1}).rows
    ranks = on(2, each="export RANK LOCAL_RANK=$RANK WORLD_SIZE=2")
    (together,) = ranks("eval", folder, data=data).rows
    assert together["loss"] == pytest.approx(alone["loss"])


# ---- Two hosts ----

SUBNET = "10.213.0"
# What mpirun calls in place of ssh. The second host has its own name, and sees none of `private`.
AGENT = """#!/bin/sh
shift
apart="hostname second; mount -t tmpfs none {private}"
exec ip netns exec {namespace} unshare --uts sh -c "$apart; $*"
"""


@pytest.fixture
def two_hosts():
    names = [f"overspill-{os.getpid()}-{host}" for host in (1, 2)]

    def ip(*words):
        return subprocess.run(["ip", *words], capture_output=True, check=False).returncode == 0

    if not shutil.which("ip") or not ip("netns", "add", names[0]):
        pytest.skip("network namespaces need root")
    try:
        assert ip("netns", "add", names[1])
        pair = ["wire", "netns", names[0], "type", "veth", "peer", "wire", "netns", names[1]]
        assert ip("link", "add", *pair)
        for host, name in enumerate(names, 1):
            assert ip("-n", name, "address", "add", f"{SUBNET}.{host}/24", "dev", "wire")
            assert all(ip("-n", name, "link", "set", link, "up") for link in ("wire", "lo"))
        yield names
    finally:
        for name in names:
            ip("netns", "delete", name)


def test_two_hosts_over_tcp(overspill, on, two_hosts, tmp_path):
    folder, private, agent = (
        models.folder("large", "bf16"),
        tmp_path / "private",
        tmp_path / "agent",
    )
    private.mkdir()
    agent.write_text(AGENT.format(namespace=two_hosts[1], private=private))
    agent.chmod(0o755)
    options = ["--host", f"{SUBNET}.1,{SUBNET}.2", "--bind-to", "none"]
    options += ["--mca", "btl", "self,tcp", "--mca", "plm_rsh_agent", str(agent)]
    offload = overspill.cache / "host$RANK"
    hosts = on(2, options=options, each=f'set -- "$@" --offload-dir {offload}')
    config = {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme"}}}
    flags = {"deepspeed": json.dumps(config), "max_steps": 3, "save_steps": 2, "threads": 1}
    flags |= {"data": models.write_rows(private / "rows.jsonl", ROWS), "save_dtype": "f32"}
    flags |= {"per_device_train_batch_size": 2, "dtype": "f32"}

    def train(command, output, **more):
        more |= {"output_dir": output, "report": private / "report.json"}
        notices = command("train", folder, **flags, **more).stderr
        return recipes.Run(parity.read_log(output), parity.read_weights(output)), notices

    expected, _ = train(on(2), private / "one-host")
    inside = ["ip", "netns", "exec", two_hosts[0]]
    for more in ({}, {"resume": True}):
        parity.drop_export(private / "two-hosts")
        ours, notices = train(hosts, private / "two-hosts", wrapper=inside, **more)
        assert parity.distance(ours.weights, expected.weights) == 0
    assert "Going on from" in notices
    ranks = json.loads((private / "report.json").read_text())["by_rank"]
    assert all(rank["spill_bytes"] > 0 for rank in ranks)
    assert all((overspill.cache / f"host{rank}").is_dir() for rank in range(2))
    counted = subprocess.run(
        [*inside, "cat", "/sys/class/net/wire/statistics/tx_bytes"], capture_output=True, check=True
    )
    assert int(counted.stdout) > ranks[0]["sent_bytes"]
