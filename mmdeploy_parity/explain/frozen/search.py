"""Find what must be frozen in PyTorch for it to compute what the file does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, product

import onnx
import torch

from mmdeploy_parity.errors import describe, log_error
from mmdeploy_parity.explain.frozen.guesses import first_states, other_answers, scalar_constants, usual_examples
from mmdeploy_parity.explain.frozen.imitation import Hypothesis, Run, Site, mode_sites
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.explain.trace.tracer import DEPARTURE, relative_error
from mmdeploy_parity.graph.names import node_module
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.onnx import is_training_norm
from mmdeploy_parity.models.state import Attribute

_WITNESSES = 3
_EXAMPLES = 6
_MOST_TRIALS = 250
_MOST_ROUNDS = 4
_MOST_STATES = 32
# Outputs of another shape, or none, are further off than any values.
_FURTHEST = 10.0


class FrozenSearch:
    """Tries hypotheses on a few samples, by the distance of the raw outputs, and confirms the best on all.

    Args:
        inputs: The arguments of ``forward`` for each sample.
        converted: The file's outputs for each sample. They are empty where it does not run.
        order: The positions of the samples, with those that show the gap first.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        graph: onnx.ModelProto,
        inputs: Sequence[Arrays],
        converted: Sequence[Arrays],
        order: Sequence[int],
        progress: Progress,
    ):
        self._module, self._graph, self._progress = module, graph, progress
        self._inputs, self._converted, self._order = inputs, converted, order
        self._witnesses = list(dict.fromkeys([*order[:_WITNESSES], order[-1]]))
        self._errors: set[str] = set()
        self._trials = 0
        self._modes: list[Site] = []
        # For each site that a run has come to, the different answers that the data has given there.
        self._answers: dict[Site, list[tuple]] = defaultdict(list)

    def find(self, state: Sequence[Site]) -> Hypothesis:
        """Return the smallest hypothesis that comes nearest to the file. It need not close the gap.

        Args:
            state: The attributes through which a call changes a later one's results.
        """
        starts = [*self._starts(), *self._earlier(state)]
        best: Hypothesis = {}
        for _ in range(_MOST_ROUNDS if any(starts) else 0):
            best = self._smallest(self._descend(self._nearest([best, *starts])))
            refuting = self._refuting(best) if self._distance(best) == 0 else None
            if refuting is None:
                break
            self._witnesses.append(refuting)
        return best

    def run(self, hypothesis: Hypothesis, inputs: Arrays, *, carries_state: bool = False) -> Run:
        self._progress.check_time()
        run = Run(self._module, hypothesis)
        try:
            run(inputs, carries_state=carries_state)
        except Exception as error:  # With another answer than the data's, a model can raise anything.
            if describe(error) not in self._errors:
                log_error(error)
                self._errors.add(describe(error))
        return run

    def deciding(self, inputs: Arrays, example: Arrays) -> list[Site]:
        """Return the reads that change the outputs for some inputs, when they give an example's answers."""
        reads = {site: tuple(given) for site, given in self.run({}, example).sites.items() if site.kind == 'read'}
        plain = self.run({}, inputs).outputs if reads else []
        return [site for site in reads if distance(self.run({site: reads[site]}, inputs).outputs, plain)]

    def _follows_the_data(self, site: Site) -> bool:
        """Whether a read has been seen to give several answers, or is a condition, which may well have just one."""
        return len(self._answers[site]) > 1 or isinstance(self._answers[site][0][0], bool)

    def _record(self, hypothesis: Hypothesis, inputs: Arrays) -> Hypothesis:
        """Return the sites that a run comes to, with their answers."""
        sites = {site: tuple(answers) for site, answers in self.run(hypothesis, inputs).sites.items()}
        for site, answers in sites.items():
            if _key(answers) not in map(_key, self._answers[site]):
                self._answers[site].append(answers)
        return sites

    def _starts(self) -> Iterator[Hypothesis]:
        """Yield each kind of freeze alone, and the traces that the samples and the usual examples would give."""
        first = self._inputs[self._order[0]]
        # A sample on which the file is right may be the one that it was traced with.
        positions = dict.fromkeys([0, *reversed(self._order[-_EXAMPLES:]), self._order[0]])
        traces = [self._record({}, self._inputs[position]) for position in positions]
        if any(site.kind == 'read' for site in self._answers):
            traces += [self._record({}, example) for example in usual_examples(first)]
        writes = {site: () for site in self._answers if site.kind == 'write'}
        self._modes = mode_sites(self._module, self._answers)
        yield writes
        yield from self._trained()
        for trace in traces:
            reads = {site: answers for site, answers in trace.items() if self._may_freeze(site)}
            yield reads
            yield {site: answers for site, answers in reads.items() if site.name not in ('numel', 'shape', 'size')}

    def _earlier(self, state: Sequence[Site]) -> Iterator[Hypothesis]:
        choices = []
        for site in state:
            value = getattr(self._module.get_submodule(site.module), site.name, None)
            guesses = first_states(value, str(Attribute(site.module, site.name)), self._graph)
            choices.append([*zip(guesses), ()])
        return (dict(zip(state, choice)) for choice in islice(product(*choices), _MOST_STATES))

    def _may_freeze(self, site: Site) -> bool:
        return site.kind == 'read' and site.role != 'assertion' and self._follows_the_data(site)

    def _trained(self) -> Iterator[Hypothesis]:
        """The file shows which batch norms it has in train mode, unless it has lost its names."""
        nodes = [node for node in self._graph.graph.node if is_training_norm(node)]
        named = {node_module(node, dict(self._module.named_modules())) for node in nodes}
        own = [site for site in self._modes if site.name == 'training']
        for sites in (self._modes, own, [*own, *(site for site in self._modes if site.module in named)]):
            yield dict.fromkeys(sites, ())

    def _nearest(self, hypotheses: Iterable[Hypothesis]) -> Hypothesis:
        best, least, seen = {}, float('inf'), set()
        for hypothesis in hypotheses:
            key = frozenset((site, _key(answers)) for site, answers in hypothesis.items())
            if key not in seen and (distance := self._distance(hypothesis, least)) < least:
                best, least = dict(hypothesis), distance
            seen.add(key)
            if least == 0 or self._trials > _MOST_TRIALS:
                break
        return best

    def _descend(self, current: Hypothesis) -> Hypothesis:
        """Change one site at a time, for as long as that brings the outputs nearer."""
        while (before := self._distance(current)) > 0:
            # Behind a frozen branch lie sites that the data never leads to.
            reached = self._record(current, self._inputs[self._order[0]])
            for site in [*self._answers, *(one for one in self._modes if one.name == 'training')]:
                current = self._nearest([current, *self._variants(current, site, reached)])
            current = self._nearest([current, *({**current, **trained} for trained in self._trained())])
            if self._distance(current) >= 0.9 * before:
                break
        return current

    def _variants(self, current: Hypothesis, site: Site, reached: Hypothesis) -> Iterator[Hypothesis]:
        if site in current:
            yield without(current, [site])
        elif site.kind == 'write' or site.name == 'training':
            yield {**current, site: ()}
        if self._may_freeze(site):
            given = current.get(site) or reached.get(site) or self._answers[site][0]
            guesses = other_answers(given, scalar_constants(self._graph), is_loop=site.role == 'loop')
            yield from ({**current, site: answers} for answers in (*self._answers[site], *guesses))

    def _smallest(self, hypothesis: Hypothesis) -> Hypothesis:
        """Leave out what brings the outputs no nearer. The norms, of which a network has dozens, go together."""
        norms = [site for site in hypothesis if site.name == 'norm']
        distance = self._distance(hypothesis)
        for group in filter(None, [norms, *([site] for site in reversed(list(hypothesis)) if site not in norms)]):
            if self._distance(without(hypothesis, group), 1.01 * distance) <= 1.01 * distance:
                hypothesis = without(hypothesis, group)
        return hypothesis

    def _refuting(self, hypothesis: Hypothesis) -> int | None:
        others = [position for position in self._order if position not in self._witnesses]
        return next((position for position in others if self._error(hypothesis, position) > 0), None)

    def _distance(self, hypothesis: Hypothesis, limit: float = float('inf')) -> float:
        """Add up the errors on the witnesses. The sum stops once it has passed ``limit``."""
        self._trials += 1
        total = 0.0
        for position in self._witnesses:
            total += self._error(hypothesis, position)
            if total > limit:
                break
        return total

    def _error(self, hypothesis: Hypothesis, position: int) -> float:
        return distance(self.run(hypothesis, self._inputs[position]).outputs, self._converted[position])


def distance(ours: Arrays, theirs: Arrays) -> float:
    """Return the largest error among some outputs. It is 0 for rounding, and where neither side has any."""
    if len(ours) != len(theirs):
        return _FURTHEST
    error = max(map(relative_error, ours, theirs), default=0)
    return 0 if error <= DEPARTURE else min(error, _FURTHEST)


def without(hypothesis: Hypothesis, sites: Iterable[Site]) -> Hypothesis:
    left_out = set(sites)
    return {site: answers for site, answers in hypothesis.items() if site not in left_out}


def _key(answers: tuple) -> tuple:
    """Return answers in a form that can be compared. Some are tensors, arrays or lists."""
    arrays = (answer.cpu().numpy() if torch.is_tensor(answer) else answer for answer in answers)
    return tuple(array.tobytes() if hasattr(array, 'tobytes') else repr(array) for array in arrays)
