"""Spares Triton's interpreter work that changes no result, and that is nearly half of its time."""

import dataclasses


def speed_up_the_interpreter(monkeypatch):
    from triton.runtime import interpreter

    # It reads the verdict of its overflow checks only when debugging.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))

    # It patches the whole language again at each call of such as `tl.sum`. Once in a launch is enough.
    patch_language, patched_for = interpreter._patch_lang, set()

    def patch_once(function):
        if not function.__module__.startswith("triton."):  # a kernel of ours begins
            patched_for.clear()
        elif function.__module__ in patched_for:
            return None
        patched_for.add(function.__module__)
        return patch_language(function)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
