"""Suites of tasks whose records are read from files and whose long prompts are cut in the middle."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from rdkv.bench.answering import Answering, Case, Sample
from rdkv.bench.base import Record, Setup, as_list, check_limits, chosen_tasks
from rdkv.bench.data import read_jsonl
from rdkv.bench.prompts import cut_middle
from rdkv.errors import RdkvError, check_choice
from rdkv.files import user_path

TEMPLATE_ROOM = 96  # tokens left for the chat template, and for a cut prompt that tokenizes to a little more


@dataclass(frozen=True)
class Suite(Answering):
    known_tasks: ClassVar[tuple[str, ...]]
    default_tasks: ClassVar[tuple[str, ...]]
    fields: ClassVar[Mapping[str, Any]]

    tasks: Any
    lengths: Any
    samples: int | None
    path: str | None
    new_tokens: Any
    chat_template: bool | None

    @abstractmethod
    def file(self, task: str, data_dir: Path | None) -> Any: ...

    @abstractmethod
    def maker(self, task: str, data_dir: Path | None) -> Callable[[Record], Sample]:
        """What turns one of the task's records into a sample, before any cut."""

    def cases(self, setup: Setup, tokenizer: Any) -> list[Case]:
        tasks = chosen_tasks(type(self).__name__, self.tasks, self.default_tasks, self.known_tasks)
        lengths = as_list("bench.lengths", setup.window if self.lengths is None else self.lengths)
        limits = self.new_tokens if isinstance(self.new_tokens, dict) else dict.fromkeys(tasks, self.new_tokens)
        check_choice("bench.chat_template", self.chat_template, (None, True, False))
        check_limits(samples=self.samples)
        for task, limit in limits.items():
            check_choice("task in bench.new_tokens", task, self.known_tasks)
            check_limits(new_tokens=limit)
        for length in lengths:
            setup.check_length(length, cells=[])
        cases = []
        for task in tasks:
            make = self.maker(task, setup.data_dir)
            file = user_path(self.path) / f"{task}.jsonl" if self.path else self.file(task, setup.data_dir)
            records = read_jsonl(file, self.fields, self.samples)
            make(records[0]).score("")  # a scorer whose package is missing fails now
            for length in lengths:
                build = partial(self._sample, setup, tokenizer, make, length, limits.get(task))
                cases += [Case(task, length, n, partial(build, record), record) for n, record in enumerate(records)]
        return cases

    def _sample(
        self,
        setup: Setup,
        tokenizer: Any,
        make: Callable[[Record], Sample],
        length: int,
        limit: int | None,
        record: Record,
    ) -> Sample:
        sample = make(record)
        prompt, new_tokens = sample.prompt, limit or sample.new_tokens
        room = min(length, setup.window - new_tokens - TEMPLATE_ROOM)
        if room < 2:
            raise RdkvError(
                f"{new_tokens} new tokens leave no room in a window of {setup.window}; set bench.new_tokens"
            )
        context, question = cut_middle(tokenizer, prompt.context, prompt.question, room)
        chat = prompt.chat if self.chat_template is None else self.chat_template
        return sample._replace(
            prompt=prompt._replace(context=context, question=question, chat=chat), new_tokens=new_tokens
        )
