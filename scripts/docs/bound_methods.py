"""A Griffe extension that documents `step.run` and `step.arun` as functions.

They are methods of a default `StepRunner`, which a reader of the source sees only as two assignments.
"""

import griffe


class BoundMethods(griffe.Extension):
    def on_module_members(self, *, mod: griffe.Module, **_: object) -> None:
        if mod.path != "mainline_jobs.step":
            return
        for name in ("run", "arun"):
            method = mod["StepRunner"][name]
            parameters = griffe.Parameters(*list(method.parameters)[1:])
            function = griffe.Function(
                name, parameters=parameters, returns=method.returns, lineno=method.lineno
            )
            if method.docstring:
                function.docstring = griffe.Docstring(method.docstring.value, parent=function)
                function.docstring.parser = method.docstring.parser
                function.docstring.parser_options = method.docstring.parser_options
            mod.set_member(name, function)
