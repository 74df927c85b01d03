"""The tags with which each model family marks the reasoning and the answer of a reply."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Markup:
    """A reply is a thought and then an answer. With `answer_starts`, it is any number of marked sections."""

    name: str
    thought_start: str = ""
    thought_end: str = ""
    answer_starts: tuple[str, ...] = ()
    answer_end: str = ""
    next_section: str = ""  # the header that the model repeats before every section but its first
    header_ends: tuple[str, ...] = ()  # finding one in content shows a section of an unknown kind
    space_before: bool = False  # these two are padding that the template puts round an answer
    line_break_after: bool = False

    @property
    def tags(self) -> list[str]:
        tags = [self.thought_start, self.thought_end, *self.answer_starts, self.answer_end, self.next_section]
        return [tag for tag in tags if tag]

    def is_in_thought(self, prompt: str) -> bool:
        """Whether the prompt itself begins the reply's thought."""
        return bool(self.thought_start) and prompt.rstrip().endswith(self.thought_start)

    def is_past_thought(self, prompt: str) -> bool:
        """Whether the prompt itself ends the thought, as templates do to turn reasoning off."""
        return bool(self.thought_end) and prompt.rstrip().endswith(self.thought_end)


PLAIN = Markup("none")
THINK = Markup("`<think>`", "<think>", "</think>")
_MARKUPS = (
    Markup(
        "channels",
        "<|channel|>analysis<|message|>",
        "<|end|>",
        (
            "<|channel|>final<|message|>",
            "<|channel|>commentary<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>final <|constrain|>JSON<|message|>",
        ),
        "<|end|>",
        "<|start|>assistant",
        ("<|message|>",),
    ),
    Markup(
        "`to=self`",
        " to=self<|message|>",
        "<|eom|>",
        (" to=user<|message|>",),
        "<|eom|>",
        "<|start|>assistant",
        ("<|message|>",),
    ),
    Markup(
        "content blocks",
        "<|content_thinking|>",
        "<|end_message|>",
        ("<|content_text|>",),
        "<|end_message|>",
        "<|message_model|>",
    ),
    Markup("thought channel", "<|channel>thought", "<channel|>"),
    Markup("`[THINK]`", "[THINK]", "[/THINK]"),
    THINK,
    Markup("none", answer_end="<|END_RESPONSE|>"),
)


def markup_of(template: str) -> Markup:
    """The markup whose tags the template's source spells."""
    for markup in _MARKUPS:
        if markup.tags[0].strip() in template or (markup is THINK and markup.thought_end in template):
            return markup
    return PLAIN
