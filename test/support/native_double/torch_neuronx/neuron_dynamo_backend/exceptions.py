"""As in the SDK, neither is a `RuntimeError`."""


class NEFFCompilationError(Exception):
    pass


class NEFFExecutionError(Exception):
    pass
