"""The engine, under DeepSpeed's names where the job is the same."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypedDict

from ._display import Screen, Silent
from ._native import call, ffi, from_c, lib, to_c
from ._options import flags, gathered
from ._rows import Row, Rows, json_rows, paths_in
from ._session import Job, Session
from .errors import OverspillError, UsageError
from .events import Evaluation, Progress, Step
from .requests import Queue, Request

if TYPE_CHECKING:  # importing NumPy would double the time to import this package
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

PathName: TypeAlias = str | os.PathLike[str]
Config: TypeAlias = Mapping[str, Any] | PathName | None
Watcher: TypeAlias = bool | Callable[[Progress], object]


class Score(TypedDict):
    loss: float
    perplexity: float
    tokens: int  # targets counted


def initialize(
    model: PathName, config: Config = None, *, progress: Watcher = True, **options: Any
) -> Engine:
    """Opens a model, an adapter or a checkpoint for training.

    `config` is a DeepSpeed configuration, and `options` are the flags of `overspill train` and
    `overspill generate`. Unless `progress` is True, nothing is printed: notices go to the
    "overspill" logger, and a function given here hears each `Progress`.
    """
    return Engine(model, config, progress, options, trains=True)


def init_inference(
    model: PathName, config: Config = None, *, progress: Watcher = True, **options: Any
) -> Engine:
    """As `initialize`, but with no optimizer, whatever the configuration says of one."""
    return Engine(model, config, progress, options, trains=False)


class Engine:
    """A model under a memory budget. Get one from `initialize` or `init_inference`."""

    def __init__(
        self,
        model: PathName,
        config: Config,
        progress: Watcher,
        options: Mapping[str, Any],
        *,
        trains: bool,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise UsageError(
                f"the model is a folder or a hub name, and not a {type(model).__name__}; for a "
                "PyTorch module, use overspill.torch, which has initialize, init_inference and "
                "OffloadAdamW"
            )
        if config is not None:
            if options.get("deepspeed") is not None:
                raise UsageError("give config or deepspeed, not both")
            options = {**options, "deepspeed": config}
        options = gathered(options)
        self._generation_config = options.get("generation_config")
        self._training = trains
        self._no_optimizer = "" if trains else "init_inference builds no optimizer; use initialize"
        self._session = Session(Screen() if progress is True else Silent(progress or None))
        self._requests = Queue(self._session)
        weakref.finalize(self, self._session.close)
        try:
            self._session.open(os.fspath(model), options)
            self._call(lib.osp_prepare, trains)
        except BaseException:
            self.close()
            raise
        self.rank: int = lib.osp_rank(self._session.handle)  # under mpirun or srun; otherwise 0
        self.world_size: int = lib.osp_ranks(self._session.handle)

    # ---- Lifetime

    def close(self) -> None:
        """Gives back all memory, disk, threads and descriptors. What was not saved is lost."""
        self._session.close()

    def stop(self) -> None:
        """Ends the running call with `StoppedError`. For callbacks, signal handlers and threads."""
        self._session.stop()

    @property
    def closed(self) -> bool:
        return not self._session.handle

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_failure: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise UsageError("an engine cannot be copied or pickled; use save_checkpoint")

    # ---- Training

    def train_batch(self, rows: Rows) -> float:
        """Takes one optimizer step over all of `rows`, and returns their mean loss before it."""
        return self.train_step(rows).loss

    def train_step(self, rows: Rows) -> Step:
        """As `train_batch`, but returns all that is known of the step."""
        self.train()
        steps: list[Step] = []
        with self._session.use(Job(on_step=[steps.append])) as engine:
            call(lib.osp_train_batch, engine, self._examples(rows), ffi.new("osp_step *"))
        return steps[0]

    def fit(
        self,
        rows: Rows,
        output_dir: PathName | None,
        *,
        eval_rows: Rows | None = None,
        callbacks: Iterable[Callable[[Step], object]] = (),
        on_evaluation: Callable[[Evaluation], object] | None = None,
    ) -> list[Step]:
        """The whole run of `overspill train`: epochs, log, checkpoints and the export.

        `rows` are read once, before the first step. Each callback hears each step, and
        `on_evaluation` each score. They may generate, evaluate and save with this engine, which
        changes no bit of the run. If one raises, or on Ctrl-C, the run saves a checkpoint and the
        exception goes on to the caller.
        """
        self.train()
        steps: list[Step] = []
        folder = ffi.NULL if output_dir is None else _path(output_dir)
        job = Job(
            [steps.append, *callbacks], on_evaluation=[on_evaluation] if on_evaluation else []
        )
        with self._session.use(job) as engine:
            call(lib.osp_fit, engine, self._examples(rows), self._examples(eval_rows), folder)
        return steps

    @property
    def global_steps(self) -> int:
        """Optimizer steps so far, with those of a checkpoint that was loaded."""
        with self._session.use() as engine:
            return int(lib.osp_steps_taken(engine))

    @property
    def training(self) -> bool:
        return self._training

    def train(self, mode: bool = True) -> Self:
        """Goes back to training, bit for bit. The state returns to RAM with the next step."""
        if not mode:
            return self.eval()
        self._need_optimizer()
        self._training = True
        return self

    def eval(self) -> Self:
        """Moves the training state to disk, and gives its RAM back."""
        self._call(lib.osp_leave_training)
        self._training = False
        return self

    def free_optimizer_and_scheduler(self) -> None:
        """Drops them for good, from RAM and from disk. The trained weights stay."""
        self._call(lib.osp_free_optimizer)
        self._training = False
        self._no_optimizer = "the optimizer has been freed, so this engine trains no more"

    # ---- Inference

    def evaluate(
        self, rows: Rows, *, on_row: Callable[[dict[str, Any]], object] | None = None
    ) -> Score:
        """The mean loss of all targets. `on_row` hears each row as `score` would return it."""
        score = ffi.new("osp_score *")
        with self._session.use(Job(on_row=[on_row] if on_row else [])) as engine:
            source = self._examples(rows)
            if on_row:
                call(lib.osp_evaluate_rows, engine, source, self._session.sink(), score)
            else:
                call(lib.osp_evaluate, engine, source, score)
        return {"loss": score.loss, "perplexity": score.perplexity, "tokens": score.tokens}

    def score(self, rows: Rows) -> list[dict[str, Any]]:
        """Each row in order, with its `loss`, and the `token_ids` and `logprobs` of its targets."""
        scored: list[dict[str, Any]] = []
        self.evaluate(rows, on_row=scored.append)
        return scored

    def generate(
        self,
        prompts: Rows,
        *,
        on_text: Callable[[str], object] | None = None,
        on_row: Callable[[dict[str, Any]], object] | None = None,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """Returns an output row for each prompt, in order. A string is a prompt; a `Path` a file.

        `options` are flags of generation, for this call alone. `on_text` hears the new text as it
        is made, prompt after prompt, and `on_row` each finished row. An `OverspillError` has the
        rows that were finished in its `rows`.
        """
        rows: list[dict[str, Any]] = []
        job = Job(on_row=[rows.append, on_row] if on_row else [rows.append], on_text=on_text)
        try:
            self._generate(job, prompts, options)
        except OverspillError as error:
            error.rows = rows
            raise
        return rows

    def generate_file(
        self, prompts: Rows, output: PathName, *, resume: bool = False, **options: Any
    ) -> None:
        """As `generate`, but writes the rows to a file of JSON Lines, and keeps none in memory.

        The file of a run that was stopped is refused. With `resume`, its rows are kept.
        """
        with self._generating(Job(), prompts, options) as (engine, rows):
            call(lib.osp_generate_file, engine, rows, _path(output), bool(resume))

    def stream(self, prompt: Row, **options: Any) -> Generator[str, None, None]:
        """Yields the new text of one prompt as it is made. Leaving the loop stops the work."""
        pieces: queue.SimpleQueue[str | BaseException | None] = queue.SimpleQueue()
        job = Job(on_text=pieces.put)

        def work() -> None:
            try:
                self._generate(job, [prompt], options)
                pieces.put(None)
            except BaseException as failure:
                pieces.put(failure)

        worker = threading.Thread(target=work, name="overspill-stream", daemon=True)
        worker.start()
        try:
            while (piece := pieces.get()) is not None:
                if isinstance(piece, BaseException):
                    raise piece
                yield piece
        finally:
            job.stopped = True
            worker.join()

    def submit(self, prompt: Row, **settings: Any) -> Request:
        """Adds a request, from any thread. Requests share the passes that waiting for one runs.

        `settings` are fields of its row, such as `max_new_tokens`. It samples anew unless it has a
        `seed`, and runs to its end token unless it has a limit. A fault in it is raised to whoever
        waits for it.
        """
        row = json.loads(next(json_rows([prompt], "prompt")))
        return self._requests.add(next(json_rows([row | settings], "prompt")))

    def tokenize(self, rows: Rows) -> list[dict[str, Any]]:
        """The `input_ids` and `labels` of each row, as training would see it."""
        results: list[dict[str, Any]] = []
        with self._session.use(Job(on_row=[results.append])) as engine:
            call(lib.osp_tokenize, engine, self._examples(rows), self._session.sink())
        return results

    def show(self, rows: Rows) -> list[str]:
        """Each row as `tokenize --show` prints it: its text, with the targets marked."""
        texts: list[str] = []
        with self._session.use(Job(on_text=texts.append)) as engine:
            call(lib.osp_show_rows, engine, self._examples(rows), self._session.sink())
        return texts

    # ---- Parameters

    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """By transformers' names, or PEFT's. A tied head is listed once, as the embedding."""
        with self._session.use() as engine:
            return _shapes(engine)

    def named_parameters(self) -> Iterator[tuple[str, NDArray[np.float32]]]:
        """Reads a copy of each parameter when its turn comes."""
        return ((name, self.get_parameter(name)) for name in self.parameter_shapes())

    def get_parameter(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        """A copy of a parameter's fp32 value, or of a run of a matrix's rows."""
        import numpy as np

        with self._session.use() as engine:
            first, count, shape = _select(engine, name, rows)
            values = np.empty(shape, np.float32)
            memory = ffi.from_buffer("float[]", values)
            call(lib.osp_get_parameter, engine, to_c(name), first, count, memory)
        return values

    def set_parameter(self, name: str, value: ArrayLike, rows: slice = slice(None)) -> None:
        """Replaces a parameter, or a run of a matrix's rows, with an array or a tensor."""
        import numpy as np

        if hasattr(value, "detach"):  # PyTorch's, perhaps in bf16 or on a GPU
            value = value.detach().float().cpu().numpy()
        values = np.require(value, np.float32, ["C", "A", "E"])
        with self._session.use() as engine:
            first, count, shape = _select(engine, name, rows)
            if shape not in (values.shape, _folded(values.shape)):
                raise UsageError(f"{name} needs the shape {shape} there, and not {values.shape}")
            memory = ffi.from_buffer("float[]", values)
            call(lib.osp_set_parameter, engine, to_c(name), first, count, memory)

    @property
    def vocab_size(self) -> int:
        return next(iter(self.parameter_shapes().values()))[0]

    def resize_token_embeddings(self, new_num_tokens: int) -> None:
        """Grows the embedding and the head. A new row starts as the mean of the old ones."""
        self._call(lib.osp_resize_vocabulary, new_num_tokens)

    # ---- Saving

    def save_checkpoint(self, path: PathName, tag: str | None = None) -> None:
        """Writes all that training needs to go on, to `path` or to `path/tag`."""
        self._need_optimizer()
        self._call(lib.osp_save_checkpoint, _path(Path(path, tag) if tag else path))

    def load_checkpoint(self, path: PathName, tag: str | None = None) -> None:
        """Loads `path` or `path/tag`. The output folder of `fit` stands for its newest one."""
        self._need_optimizer()
        folder = Path(path, tag or "")
        steps = [each.name.removeprefix("checkpoint-") for each in folder.glob("checkpoint-*")]
        if newest := max(filter(str.isdecimal, steps), key=int, default=None):
            folder /= f"checkpoint-{newest}"
        self._call(lib.osp_load_checkpoint, _path(folder))

    def save_pretrained(self, path: PathName) -> None:
        """Writes a folder that transformers loads, or a PEFT adapter when training one."""
        self._call(lib.osp_save_pretrained, _path(path))

    # ---- The plan

    def plan(self) -> str:
        """The latest job's plan, as the command prints it."""
        with self._session.use() as engine:
            return from_c(lib.osp_plan_summary(engine))

    def report(self) -> dict[str, Any]:
        """That plan and what was measured, as under `--report`."""
        with self._session.use() as engine:
            return dict(json.loads(from_c(lib.osp_report(engine))))

    def _call(self, function: Callable[..., Any], *arguments: object) -> None:
        with self._session.use() as engine:
            call(function, engine, *arguments)

    def _need_optimizer(self) -> None:
        with self._session.use():
            if self._no_optimizer:
                raise UsageError(self._no_optimizer)

    def _examples(self, rows: Rows | None) -> Any:
        if rows is None or isinstance(rows, str):
            return self._session.rows(None if rows is None else [rows])
        return self._session.rows(paths_in(rows) or json_rows(rows, "text"))

    def _generate(self, job: Job, prompts: Rows, options: Mapping[str, Any]) -> None:
        with self._generating(job, prompts, options) as (engine, rows):
            call(lib.osp_generate, engine, rows, self._session.sink())

    @contextlib.contextmanager
    def _generating(
        self, job: Job, prompts: Rows, options: Mapping[str, Any]
    ) -> Iterator[tuple[Any, Any]]:
        """The handle and the rows, with `options` in force for the length of a `with` block."""
        source = paths_in(prompts) or json_rows(prompts, "prompt")
        changes = list(flags(gathered(options, self._generation_config)))
        with self._session.use(job) as engine:
            try:
                for name, value in changes:
                    call(lib.osp_set_option, engine, name, value)
                yield engine, self._session.rows(source)
            finally:
                for name, _ in changes:  # fails only for a name that could not be set either
                    lib.osp_set_option(engine, name, ffi.NULL, ffi.new("osp_error *"))


def _path(path: PathName) -> bytes:
    return to_c(os.fsdecode(path))


def _shapes(engine: Any) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    each = ffi.new("osp_parameter *")
    while lib.osp_parameter_at(engine, len(shapes), each):
        shapes[from_c(each.name)] = (each.rows, each.columns)[-each.dimensions :]
    return shapes


def _folded(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Ours for transformers' shape of a convolution, or of a bank of experts."""
    if len(shape) != 3:
        return None
    count, rows, columns = shape
    return (count * columns,) if rows == 1 else (count * rows, columns)


def _select(engine: Any, name: str, rows: slice) -> tuple[int, int, tuple[int, ...]]:
    """The first row and the count of rows as the library sees them, and the array's shape."""
    shapes = _shapes(engine)
    shapes.setdefault("lm_head.weight", next(iter(shapes.values())))  # tied to the embedding
    if name not in shapes:
        raise UsageError(f"the model has no parameter named {name}")
    shape = shapes[name]
    run = range(shape[0])[rows]
    if len(shape) == 1 and run == range(shape[0]):
        return 0, 1, shape
    if len(shape) == 1 or run.step != 1 or not run:
        raise UsageError(f"{rows} is no run of rows in {name}, whose shape is {shape}")
    return run.start, len(run), (len(run), shape[1])
