"""Answers one request from the datasets, in one of a reader's workers."""

import logging
import traceback
from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from oarlock import wire
from oarlock.data.fingerprint import digests_by_position, fingerprint
from oarlock.data.remote import facts
from oarlock.data.remote.protocol import Outcome, Request
from oarlock.data.sources import Indexed, Source
from oarlock.errors import InputError

log = logging.getLogger(__name__)


def reply(outcome: Outcome, text: str = "") -> list[memoryview]:
    return wire.dump([outcome, text, None]) + wire.dump(None)


def _has_state(item: Any) -> bool:
    is_declared = hasattr(item, "state_dict") and hasattr(item, "load_state_dict")
    return is_declared and (not isinstance(item, Module) or bool(item.state_dict()))


class Service:
    def __init__(self, sources: Mapping[str, Source], published: Mapping[str, Any]) -> None:
        for key, source in sources.items():
            if not isinstance(source, Indexed):
                raise InputError(
                    f"{key}: a reader cannot serve a stream, because any reader must be able to "
                    "give any position. Give the dataset __len__ and __getitem__."
                )
        train = sources["data.train"]
        for key, item in {"data.train": train.dataset, "data.collate": train.collate}.items():
            if _has_state(item):
                raise InputError(
                    f"{key}: it has a state_dict, and readers keep no state. Make each sample "
                    "depend only on its index and the global generators, or load it locally."
                )
        self._sources, self._facts = sources, published

    def answer(self, request: Request) -> list[memoryview]:
        """An outcome with its text and notes, and then the content."""
        try:
            notes, content = self._answer(request)
            return wire.dump(["done", "", notes]) + wire.dump(content)
        except InputError as error:
            outcome: Outcome = "refused"
            text = str(error)
        except (Exception, SystemExit) as error:
            outcome = "unreadable" if isinstance(error, OSError) else "raised"
            text = traceback.format_exc().rstrip()
        log.warning("Could not give %s.\n%s", request, text)
        return reply(outcome, text)

    def _answer(self, request: Request) -> tuple[Any, Any]:
        if request.want == "facts":
            return None, facts.packed(self._facts, request.facts)
        if request.want == "outlines":
            return None, {
                key: {
                    "size": each.size,
                    "parts": list(each.parts),
                    "fingerprint": fingerprint(each),
                }
                for key, each in self._sources.items()
            }
        source, digests = self._sources[request.key], list[str]()

        def observe(positions: range, samples: Any) -> None:
            if request.with_digests:
                digests.extend(digests_by_position(positions, samples).values())

        source.observe = observe
        return digests, source.read(range(request.start, request.start + request.size))
