"""The settings of the serve command."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.command import CommandSettings, encoding_option
from sockeye_like.config.options import Options, group, option, same_as
from sockeye_like.device.options import DeviceOptions
from sockeye_like.inference.options import EngineOptions, SearchOptions
from sockeye_like.tokenizers.options import LanguageOptions

KEY_VARIABLE = "SOCKEYE_LIKE_API_KEY"


@dataclass(frozen=True, kw_only=True)
class LimitOptions(Options):
    """Limits of a request."""

    max_characters: int = option(20_000, kinds.integer(1), "Of all the text in one request.")
    max_upload_mb: int = option(25, kinds.integer(1), "Megabytes of a request with a recording.")
    max_audio_seconds: float = option(600.0, kinds.POSITIVE, "The length of a recording.")
    max_queue: int = option(256, kinds.integer(1), "Requests in progress. Further ones get status 503.")


@dataclass(frozen=True, kw_only=True)
class ServeSettings(CommandSettings):
    description = (
        "Serve translation models through LibreTranslate's API, and speech models through OpenAI's. "
        f"If {KEY_VARIABLE} is set, clients must give that key."
    )

    models: tuple[str, ...] = same_as(
        EngineOptions, "models", help="Model folders, exports or Hugging Face names. Each is served by itself."
    )
    host: str = option("127.0.0.1", kinds.NAME, "The address to listen on. 0.0.0.0 opens it to other machines.")
    port: int = option(5000, kinds.integer(0, 65535), "The port. 0 takes a free one.")
    engine: str = same_as(EngineOptions, "engine", help="The inference engine of the text models.")
    dtype: str | None = same_as(EngineOptions, "dtype")
    restrict_lexicon: str | None = option(None, kinds.INPUT_FILE, "A shortlist, if there is one text model.")
    encoding: str = encoding_option()
    limits: LimitOptions = group(LimitOptions)
    languages: LanguageOptions = group(LanguageOptions)
    search: SearchOptions = group(SearchOptions)
    device: DeviceOptions = group(DeviceOptions)

    def extra_errors(self) -> Iterator[str]:
        if flags := self.changed("sample", "nbest_size"):
            yield f"serve takes no {' or '.join(flags)}. A request can ask for alternatives."
