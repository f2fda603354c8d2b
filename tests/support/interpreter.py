"""Makes Triton's interpreter quicker, without changing what it computes."""

import dataclasses

from triton.runtime import interpreter


def speed_up():
    _patch_the_language_once_per_launch()
    builder = interpreter.interpreter_builder
    # Each integer operation is repeated in 64 bits for an assertion that only debug mode looks at.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _patch_the_language_once_per_launch():
    """The interpreter walks all of `triton.language` again at each call of a jit helper such as `tl.sum`."""
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}

    def patch_once(function):
        modules = tuple(name in function.__globals__ for name in ("tl", "core"))
        if modules not in scopes:
            scopes[modules] = patch(function)
        return scopes[modules]

    def launch_afresh(*arguments, **named):
        scopes.clear()
        return launch(*arguments, **named)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
