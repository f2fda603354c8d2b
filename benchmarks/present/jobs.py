"""The jobs' results as Markdown, in named blocks."""

from collections.abc import Iterator

from ..case import OURS
from ..jobs.contenders import EARLIER, EVERYONE, IN_BF16, NEWEST, TORCHAO, UNSLOTH
from . import Results, Row, figure, table, timed

# The README's few jobs, in a fine-tuner's words. The last has no padding to drop, and so gains least.
HEADLINE = {
    "chat-1b": "LoRA on chats, Llama 1B",
    "chat-8b": "LoRA on chats, Llama 8B",
    "qlora-8b": "QLoRA on chats, Llama 8B",
    "trl-dpo-1b": "TRL's DPO with LoRA, Llama 1B",
    "dense-1b": "All weights on full rows, Llama 1B",
}
# What a fine-tuner might use in our place, and its name there.
PEERS = {"compile": "`torch.compile`", "Liger": "Liger", UNSLOTH: "Unsloth"}


def _with_borrowed_peers(jobs: Results) -> Results:
    """A job that differs from another only in our switches is compared with that one's peers."""

    def borrowed(job: Results) -> Results:
        lender = jobs.get(job["peers_from"])
        if lender is None or lender["schedule"]["steps"] != job["schedule"]["steps"]:
            return {}
        return {
            name: found for name, found in lender["contenders"].items() if name in EVERYONE and name != OURS
        }

    return {name: job | {"contenders": borrowed(job) | job["contenders"]} for name, job in jobs.items()}


def _gib(found: Results) -> str:
    return f"{found['reserved_mib'] / 1024:.1f}"


def _failure(found: Results) -> str:
    if "error" not in found:
        return "interrupted"
    return "out of memory" if "out of memory" in found["error"] else "failed"


def _model(job: Results) -> str:
    sizes = (found for found in job["contenders"].values() if "parameters" in found)
    size = next((f": {found['parameters'] / 1e9:.1f}B, {found['layers']} layers" for found in sizes), "")
    return f"{job['model']}{size}"


def _machine(results: Results) -> str:
    versions: dict[str, dict[str, str]] = {OURS: {}, NEWEST: {}, UNSLOTH: {}}
    for job in results["jobs"].values():
        for name, found in timed(job).items():
            versions[name if name in versions else OURS] |= found["versions"]

    def listed(name: str) -> str:
        own = versions[name].items() - (() if name == OURS else versions[OURS].items())
        return ", ".join(map(" ".join, sorted(own)))

    sentences = {
        OURS: f"One {results['gpu']}, with",
        NEWEST: f'"{NEWEST}" is the unpatched model on',
        UNSLOTH: "Unsloth ran with",
    }
    return " ".join(f"{start} {listed(name)}." for name, start in sentences.items() if listed(name))


def _definitions(jobs: Results) -> Iterator[Row]:
    for name, job in jobs.items():
        real = f"{job['real_tokens']:,.0f} ({job['real_tokens'] / job['padded_tokens']:.0%})"
        steps = f"{job['schedule']['steps']} / {job['schedule']['profiled']}"
        yield [name, _model(job), job["batch"], real, job["training"], steps]


def _over_the_fastest_peer(found: Results, key: str) -> str:
    times = {peer: found[peer][key] for peer in PEERS if key in found.get(peer, {})}
    if not times or key not in found[OURS]:
        return ""
    fastest = min(times, key=lambda peer: times[peer])
    return f"{times[fastest] / found[OURS][key]:.2f}x ({PEERS[fastest]})"


def _headline(jobs: Results) -> Iterator[Row]:
    for name, words in HEADLINE.items():
        found = timed(jobs[name]) if name in jobs else {}
        if OURS not in found:
            continue
        ours, plain, peers = found[OURS], found.get("eager"), [c for c in PEERS if c in found]
        leanest = min(peers, key=lambda c: found[c]["reserved_mib"], default=None)
        yield [
            words,
            f"{plain['ms'] / ours['ms']:.2f}x" if plain else "",
            _over_the_fastest_peer(found, "ms"),
            _over_the_fastest_peer(found, "gpu_ms"),
            _gib(ours),
            _gib(plain) if plain else "",
            f"{_gib(found[leanest])} ({PEERS[leanest]})" if leanest else "",
        ]


def _race(jobs: Results) -> str:
    columns = [c for c in EVERYONE if any(c in job["contenders"] for job in jobs.values())]

    def cell(found: Results | None) -> str:
        if found is None:
            return ""
        return f"{figure(found['ms'])} / {_gib(found)}" if "ms" in found else _failure(found)

    rows = ([name, *(cell(job["contenders"].get(c)) for c in columns)] for name, job in jobs.items())
    return table(["Job", *columns], rows)


def _over_earlier(jobs: Results) -> Iterator[Row]:
    for name, job in jobs.items():
        if timed(job).keys() >= {OURS, EARLIER}:
            ours, earlier = timed(job)[OURS], timed(job)[EARLIER]
            speeds = [
                f"{earlier[key] / ours[key]:.2f}x" if key in ours and key in earlier else ""
                for key in ("ms", "first_pass_ms", "gpu_ms")
            ]
            memory = (
                f"{ours['reserved_mib'] / earlier['reserved_mib']:.2f}x" if earlier["reserved_mib"] else ""
            )
            yield [name, *speeds, memory]


def _in_fp8(jobs: Results) -> Iterator[Row]:
    def against(ours: Results, other: Results | None) -> Row:
        if other is None:
            return ["", ""]
        return [f"{other['ms'] / ours['ms']:.2f}x", f"{_gib(ours)} / {_gib(other)}"]

    for name, job in jobs.items():
        if (found := timed(job)).keys() >= {OURS, IN_BF16}:
            yield [name, *against(found[OURS], found[IN_BF16]), *against(found[OURS], found.get(TORCHAO))]


def _loss_gap(found: Results, ours: Results) -> str:
    if found is ours or "losses" not in found or "losses" not in ours:
        return ""
    return f"{max(abs(a - b) for a, b in zip(found['losses'], ours['losses'], strict=False)):.1e}"


def _details(jobs: Results) -> Iterator[Row]:
    for name, job in jobs.items():
        for contender, found in timed(job).items():
            yield [
                name,
                contender,
                figure(found["ms"]),
                f"{1e3 * job['real_tokens'] / found['ms']:,.0f}",
                *((figure(found["gpu_ms"]), f"{found['idle']:.0%}") if "gpu_ms" in found else ("", "")),
                figure(found["first_pass_ms"]),
                f"{found['first_pass_steps_ms'][0] / 1e3:.1f}",
                _gib(found),
                _loss_gap(found, job["contenders"].get(OURS, {})),
            ]


def job_tables(results: Results) -> dict[str, str]:
    if not (jobs := results.get("jobs")):
        return {}
    compared = _with_borrowed_peers(jobs)
    blocks = {
        "job machine": _machine(results),
        "job headline": table(
            [
                "Job", "Speed over unpatched", "over the fastest peer", "the same in GPU time",
                "Our memory, GiB", "unpatched", "the leanest peer's",
            ],
            _headline(compared),
        ),
        "job definitions": table(
            ["Job", "Model", "Batch", "Real tokens a step", "Training", "Steps a pass / profiled"],
            _definitions(jobs),
        ),
        "jobs": _race(compared),
        "jobs over earlier": table(
            ["Job", "Speed", "in the first pass", "in GPU time", "Reserved memory"], _over_earlier(compared)
        ),
        "jobs in fp8": table(
            ["Job", "Speed over our bf16", "GiB, fp8 / bf16", "over torchao", "GiB, ours / torchao's"],
            _in_fp8(jobs),
        ),
        "job details": table(
            [
                "Job", "Contender", "Step, ms", "Real tokens a second", "GPU, ms", "Idle",
                "First pass, ms a step", "Its first step, s", "Reserved GiB", "Largest loss gap to ours",
            ],
            _details(jobs),
        ),
    }  # fmt: skip
    return {name: text for name, text in blocks.items() if text}
