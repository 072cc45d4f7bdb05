"""Where an edit that memory keeps came from."""

from kernelopt.record import Record


class Provenance(Record, frozen=True):
    """The run in which an LLM wrote an edit. It goes into results, which are passed round, so it names no path."""

    id: str  # as `kernelopt memory` lists it
    run: str  # the name of that run's directory
    problem: str
    provider: str
    llm: str  # the model that answered, where its provider said
    device: str
    date: str
    speedup: float  # in that run's final verdict, of the whole recipe

    @property
    def author(self) -> str:
        return f"{self.llm} ({self.provider})" if self.llm not in ("", self.provider) else self.provider

    def __str__(self) -> str:
        return (
            f"written by {self.author} for {self.problem} in the run {self.run}, on {self.date}, and kept as {self.id}"
        )
