"""What the name of a column says: its words, its language and its role."""

import enum
import functools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from sockeye_like.core.languages import is_language, plain_code

_PLAIN_SOURCES = {"source", "src", "input", "original", "prompt"}
_PLAIN_TARGETS = {"target", "trg", "tgt", "output", "translation", "reference", "completion"}
_PLAIN_TEXT_WORDS = {"text", "sentence", "segment", "string", "term"}
_SOURCES = _PLAIN_SOURCES | set("orig msgid question query instruction article incorrect".split())
_TARGETS = _PLAIN_TARGETS | set("translated ref msgstr answer response reply summary correct corrected".split())
_TEXT_WORDS = _PLAIN_TEXT_WORDS | set("sent txt phrase word line content column col field version side in".split())
#: With one of these, a column is about the text beside it.
_METADATA = set("id index key language lang locale note comment status score url file length count".split())
#: Each English word, and what stands for it in other languages' tables
_TRANSLATIONS = """
source quelle quelltext ausgangstext quellsprache ausgangssprache fuente origen origine fonte origem bron brontekst
источник оригинал 原文 源语言 원문;
target ziel zieltext zielsprache cible destino destinazione doel doeltekst 目标语言;
translation übersetzung traduction traducción traduzione tradução vertaling перевод 译文 譯文 訳文 翻译 翻訳 번역;
original originaltext originale; text texte texto testo tekst текст 文本; sentence satz sätze frase;
term begriff benennung terme término termine термин 术语 用語; word wort mot palabra; question frage pregunta;
answer antwort réponse respuesta; column spalte colonne columna; input eingabe; output ausgabe;
summary zusammenfassung; start anfang beginn von début inicio; end ende bis fin; duration dauer durée duración;
file datei fichier archivo"""
_ENGLISH = {word: words.split()[0] for words in _TRANSLATIONS.split(";") for word in words.split()}
_VOCABULARY = _SOURCES | _TARGETS | _TEXT_WORDS | _METADATA
#: The names of languages are looked up in these, and in those of the corpus.
_LOCALES = ("en", "de", "fr", "es")
_MOST_WORDS, _MOST_CHARACTERS = 6, 60


class Fit(enum.IntEnum):
    """How well a name is understood. Among columns for one purpose, the best fit wins."""

    #: ``de``, ``Source text``
    PLAIN = enum.auto()
    #: ``German sentences``, ``target2``
    KNOWN = enum.auto()
    #: ``title_de``, ``German (reviewed)``
    PARTLY = enum.auto()
    NONE = enum.auto()


@dataclass(frozen=True)
class Heading:
    fit: Fit = Fit.NONE
    #: A code in lower case, perhaps with a script or a region
    language: str = ""
    #: source, target, or text
    role: str = ""
    is_metadata: bool = False
    #: Its other words. Two headings that are equal translate each other.
    words: frozenset[str] = frozenset()


def words_of(name: str) -> list[str]:
    """A name's words in lower case, and in English where they are known. ``startTime`` and ``text2`` have two."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    words = re.findall(r"[^\W\d_]+|\d+", spaced.casefold())
    return [_ENGLISH.get(word, word) for word in words]


def heading_of(name: str, languages: Sequence[str] = ()) -> Heading:
    name = name.strip()
    if len(name) > _MOST_CHARACTERS or not 0 < len(spelled := words_of(name)) <= _MOST_WORDS:
        return Heading()
    words = [word[:-1] if word.endswith("s") and word[:-1] in _VOCABULARY else word for word in spelled]
    known = {word for word in words if word in _VOCABULARY}
    rest = [word for word in words if word not in known]
    # Outside of Hugging Face's translation objects, id is seldom Indonesian.
    if name == "translation.id":
        return Heading(Fit.PLAIN, "id")
    # These begin sentences, though no and it are codes too.
    if re.match("[Nn]o |[Ii]t |[LlDd]['’]", name):
        return Heading()
    language = _language("-".join(rest), languages) or (_language(name, languages) if rest else "")
    if language:
        is_plain = set(spelled) <= {*rest, *_PLAIN_SOURCES, *_PLAIN_TARGETS, *_PLAIN_TEXT_WORDS}
        fit, rest = Fit.PLAIN if is_plain else Fit.KNOWN, []
    elif known - {"in"} and all(word.isdecimal() or len(word) == 1 for word in rest):
        fit = Fit.PLAIN if set(spelled) <= _PLAIN_SOURCES | _PLAIN_TARGETS | _PLAIN_TEXT_WORDS else Fit.KNOWN
    else:
        fit, language = Fit.PARTLY, _mentioned_language(name, rest, languages)
    roles = [role for role, names in (("source", _SOURCES), ("target", _TARGETS)) if known & names]
    if fit < Fit.PARTLY and not (roles or language) and known & _TEXT_WORDS:
        roles = ["source" if known == {"term"} else "text"]
    role = roles[0] if len(roles) == 1 else ""
    if fit is Fit.PARTLY and (not (language or role) or name.endswith((".", "!", "?"))):
        return Heading()
    return Heading(fit, language, role, bool(known & _METADATA), frozenset([*known, *rest]))


def _language(name: str, languages: Sequence[str]) -> str:
    """The code for a whole name such as ``de-DE``, ``deu_Latn``, ``German (Austria)`` or ``Allemand``."""
    name = name.casefold()
    if is_language(name):
        return plain_code(name) + re.sub(r"^[^-_ (]*", "", name).replace("_", "-")
    return _codes_by_name(tuple(languages)).get(name, "") if len(name) > 1 else ""


def _mentioned_language(name: str, words: Sequence[str], languages: Sequence[str]) -> str:
    """Finds a language within a name. Codes such as "it" count only as in title_it, Title (it) or Title IT."""
    marked = words if " " not in name else re.findall(r"[(\[](\w+)(?:-\w+)?[)\]]|\b([A-Z]{2})\b", name)
    codes = {"".join(code).casefold() for code in marked} if " " not in name or not name.isupper() else set()
    candidates = (word for word in words if len(word) > 3 or not word.isascii() or word in codes)
    return next(filter(None, (_language(word, languages) for word in candidates)), "")


@functools.cache
def _codes_by_name(languages: tuple[str, ...]) -> dict[str, str]:
    # Importing it takes longer than reading most glossaries.
    from babel import Locale, localedata

    wanted = list(map(plain_code, languages))
    return {
        "-".join(words_of(name)): code
        for locale in filter(localedata.exists, dict.fromkeys([*_LOCALES, *wanted]))
        for code, name in Locale.parse(locale).languages.items()
        if code in wanted or (len(code) == 2 and is_language(code))
    }
