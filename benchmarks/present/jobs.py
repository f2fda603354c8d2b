"""The jobs' results as Markdown, in named blocks."""

from collections.abc import Iterator

from ..case import OURS
from ..jobs import JOBS
from . import Results, Row, failure, figure, listed, setups, table, timed

# What the tables and the plot read of a contender.
FIGURES = ("ms", "gpu_ms", "idle", "first_pass_ms", "first_pass_steps_ms", "reserved_mib", "losses")
FIGURES += ("parameters", "layers", "reply_tokens", "error")


def versions_of(job: Results) -> str:
    """The libraries that a job ran on, and then those in which a contender differed."""
    shared: dict[str, str] = {}
    differences = []
    for name, found in sorted(timed(job).items(), key=lambda item: item[0] != OURS):
        own = {
            key: value for key, value in found["versions"].items() if shared.setdefault(key, value) != value
        }
        if own:
            differences.append(f"for {name}, {listed(own)}")
    return "; ".join([listed(shared), *differences])


def _model(job: Results) -> str:
    sizes = (found for found in job["contenders"].values() if "parameters" in found)
    size = next((f": {found['parameters'] / 1e9:.1f}B, {found['layers']} layers" for found in sizes), "")
    return f"{job['model']}{size}"


def _definitions(jobs: Results) -> Iterator[Row]:
    for name, job in jobs.items():
        real = f"{job['real_tokens']:,.0f} ({job['real_tokens'] / job['padded_tokens']:.0%})"
        steps = f"{job['schedule']['steps']} / {job['schedule']['profiled']}"
        yield [name, _model(job), job["batch"], real, job["training"], steps]


def _time(found: Results, ours: Results, key: str) -> str:
    if key not in found:
        return ""
    ratio = f" ({found[key] / ours[key]:.2f}x)" if key in ours and found is not ours else ""
    return f"{figure(found[key])}{ratio}"


def _loss_gap(found: Results, ours: Results) -> str:
    # In GRPO each contender draws its own replies.
    if found is ours or "losses" not in found or "losses" not in ours or "reply_tokens" in ours:
        return ""
    return f"{max(abs(a - b) for a, b in zip(found['losses'], ours['losses'], strict=False)):.1e}"


def _times(jobs: Results) -> Iterator[Row]:
    for name, job in jobs.items():
        ours = job["contenders"].get(OURS, {})
        for contender, found in job["contenders"].items():
            if "ms" not in found:
                yield [name, contender, failure(found), *[""] * 7]
                continue
            yield [
                name,
                contender,
                _time(found, ours, "ms"),
                _time(found, ours, "gpu_ms"),
                f"{found['reserved_mib'] / 1024:.1f}",
                f"{found['idle']:.0%}" if "idle" in found else "",
                f"{1e3 * job['real_tokens'] / found['ms']:,.0f}",
                figure(found["first_pass_ms"]),
                f"{found['first_pass_steps_ms'][0] / 1e3:.1f}",
                _loss_gap(found, ours),
            ]


def job_tables(jobs: Results) -> dict[str, str]:
    return {
        "jobs": table(
            [
                "Job", "Contender", "Step, ms", "GPU, ms", "Reserved GiB", "Idle", "Real tokens a second",
                "First pass, ms a step", "Its first step, s", "Largest loss gap to ours",
            ],
            _times(jobs),
        ),
        "job definitions": table(
            ["Job", "Model", "Batch", "Real tokens a step", "Training", "Steps a pass / profiled"],
            _definitions(jobs),
        ),
        "job setups": setups(jobs),
    }  # fmt: skip


def untimed_jobs(jobs: Results) -> str:
    rows = (
        [job.name, job.model.name, job.shape, job.training] for job in JOBS.values() if job.name not in jobs
    )
    return table(["Job", "Model", "Batch", "Training"], rows) or "None."
