"""A folder of audio files: with Hugging Face's metadata, in LibriSpeech's layout, or with a text file beside each."""

import logging
import os
import re
from collections.abc import Iterator, Sequence

from sockeye_like.audio.recording import Recording
from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.corpora.cues import CUE_TIMES, SUBTITLE_ENDINGS, read_cues, subtitles_beside, text_of
from sockeye_like.data.audio.corpora.tables import read_recordings
from sockeye_like.storage.lines import read_entry_lines, split_tokens
from sockeye_like.storage.outputs import MEDIA_ENDINGS

logger = logging.getLogger(__name__)

_METADATA = ("metadata.csv", "metadata.jsonl")
_PLAIN_ENDINGS = (".txt", ".lab", ".normalized.txt", ".TXT")
TRANSCRIPT_ENDINGS = (*_PLAIN_ENDINGS, *SUBTITLE_ENDINGS)
_LIBRISPEECH = ".trans.txt"
#: A start and an end before the text: in samples from 0 for TIMIT and HTK, and in seconds for Audacity's labels
_TIMED_LINE = re.compile(r"0 \d{4,} \D|\d+[.,]\d{6}\t\d+[.,]\d{6}\t")


def read_folder(folder: str, encoding: str, needs_text: bool, language: str | None) -> Iterator[Recording]:
    """`language` is that of the text, by which subtitles are chosen."""
    files = _files_in(folder)
    if tables := [path for path in files if os.path.basename(path) in _METADATA]:
        # They are usually the splits, and the test set must not be trained on.
        if len(tables) > 1:
            raise UserError(f"{folder} holds several corpora: {', '.join(tables[:3])}. Name those that you mean.")
        place = os.path.join(os.path.dirname(tables[0]), "")
        if outside := [path for path in files if path.lower().endswith(MEDIA_ENDINGS) and not path.startswith(place)]:
            message = "%s: only what %s lists is used. Recordings outside its folder: %d, such as %s."
            logger.warning(message, folder, tables[0], len(outside), outside[0])
        return read_recordings(tables[0], encoding, needs_text)
    audio = media_files(folder, files)
    if lists := [path for path in files if path.endswith(_LIBRISPEECH)]:
        return _librispeech(lists, audio, encoding)
    if not needs_text:
        return (Recording(path, os.path.relpath(path, folder)) for path in audio)
    transcripts = {path: transcript_beside(path, language) for path in audio}
    if not any(transcripts.values()):
        raise UserError(
            f"{folder} has audio files but no transcripts{f' in {language}' if language else ''}. It needs a .txt, "
            ".srt or .vtt file beside each, a metadata.csv with file_name and transcription, "
            "LibriSpeech's *.trans.txt, or Kaldi's wav.scp and text."
        )
    return (with_transcript(path, os.path.relpath(path, folder), transcripts[path], encoding) for path in audio)


def media_files(folder: str, files: Sequence[str] | None = None) -> list[str]:
    """The audio and video files in a folder and below it, sorted by name."""
    files = _files_in(folder) if files is None else files
    if not (audio := [path for path in files if path.lower().endswith(MEDIA_ENDINGS)]):
        raise UserError(f"{folder} holds no audio or video files, and no wav.scp or metadata.csv that lists any.")
    if others := [path for path in files if not path.lower().endswith((*MEDIA_ENDINGS, *TRANSCRIPT_ENDINGS))]:
        logger.info("%s: files of other types are left out: %d, such as %s.", folder, len(others), others[0])
    return audio


def transcript_beside(audio: str, language: str | None) -> str | None:
    paths = (stem + ending for stem in (os.path.splitext(audio)[0], audio) for ending in _PLAIN_ENDINGS)
    return next(filter(os.path.isfile, paths), None) or subtitles_beside(audio, language)


def with_transcript(audio: str, name: str, transcript: str | None, encoding: str) -> Recording:
    is_subtitles = (transcript or "").lower().endswith(SUBTITLE_ENDINGS)
    lines = list(read_entry_lines(transcript, encoding)) if transcript and not is_subtitles else []
    # An editor may have saved subtitles as .txt.
    if transcript and (is_subtitles or any(map(CUE_TIMES.fullmatch, lines))):
        return Recording(
            audio, name, text_of([cue.text for cue in read_cues(transcript, encoding)]), listed_in=transcript
        )
    times = 2 if lines and _TIMED_LINE.match(lines[0]) else 0
    words = (word for line in lines for word in split_tokens(line)[times:])
    return Recording(audio, name, " ".join(words), listed_in=transcript or "")


def _librispeech(lists: Sequence[str], audio: Sequence[str], encoding: str) -> Iterator[Recording]:
    """Audio that no list names has no text, and is counted as such."""
    unlisted = {os.path.splitext(path)[0]: path for path in audio}
    for path in lists:
        for number, line in enumerate(read_entry_lines(path, encoding), 1):
            if fields := split_tokens(line):
                stem = os.path.join(os.path.dirname(path), fields[0])
                file = unlisted.pop(stem, f"{stem}.flac")
                yield Recording(file, fields[0], " ".join(fields[1:]), listed_in=path, line=number)
    yield from (Recording(path, os.path.basename(stem)) for stem, path in unlisted.items())


def _files_in(folder: str) -> list[str]:
    """All files but hidden ones, such as those that macOS leaves beside each file of a zip."""

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error

    paths, seen = list[str](), set[str]()
    for place, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        is_new = os.path.realpath(place) not in seen
        seen.add(os.path.realpath(place))
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        paths += [os.path.join(place, name) for name in sorted(names) if is_new and not name.startswith(".")]
    return paths
