"""A client's page, from its own folder alone. It holds no metric, and no label or class."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dpzv.report.rendering import render
from dpzv.report.wording import MISSING, Bars, Table, counted, share, split_sizes
from dpzv.runs.directory import DONE_FILE, PartyFiles
from dpzv.runs.results import OwnImportance, PartyFindings, Rows
from dpzv.serving.ledger import Counts, read_counts
from dpzv.text import size
from dpzv.transport import messages
from dpzv.vertical.client import read_manifest
from dpzv.vertical.explanation import read_column_importance
from dpzv.vertical.open.spec import OpenManifest
from dpzv.vertical.open.upload_noise import UploadPlan
from dpzv.vertical.sealed.spec import SealedManifest
from dpzv.vertical.spec import ClientManifest
from dpzv.vertical.traffic_log import Tally, read_traffic

_MOST_BARS = 15
_MOST_DAYS = 31


class _Item(NamedTuple):
    """Messages of some `kinds`, which hold `each` about every one of so many `rows`."""

    title: str
    kinds: tuple[str, ...]
    rows: int | None = None
    each: str = "no row by itself"


def partner_page(folder: Path) -> str:
    folder = folder.resolve()
    files = PartyFiles(folder.parent, folder.name)
    record = files.read_record()
    manifest, traffic = read_manifest(record), read_traffic(folder)
    terms, importance = manifest.terms, read_column_importance(files)
    shown = PartyFindings(rows=terms.counts.total, **terms.disclosure(files.party, manifest.offer))
    served = read_counts(folder)
    noise = UploadPlan(**record["upload"]) if record.get("upload") else None
    if isinstance(manifest, SealedManifest):
        sent, received = _sealed_items(manifest)
        own_terms, prediction = _sealed_terms(manifest), counted(manifest.terms.bits_per_row, "bit")
    else:
        assert isinstance(manifest, OpenManifest)
        sent, received = _open_items(files.party, manifest)
        own_terms, prediction = (
            _open_terms(manifest, noise),
            counted(manifest.offer.width, "number"),
        )
    predicted = traffic.sent.get(messages.PREDICT, Tally()).rows if traffic else 0
    if predicted:
        sent.append(_Item("Joint prediction", (messages.PREDICT,), predicted, prediction))
    sent.insert(0, _Item("IDs, for matching", (messages.BLIND, messages.IDS), None, "see above"))
    matched = _Item("The common IDs", (messages.ROWS,), terms.counts.total, "its ID and its part")
    return render(
        "partner.html",
        title=files.party,
        terms=terms,
        shown=shown,
        numbers=_numbers(files.party, manifest) if isinstance(manifest, OpenManifest) else None,
        noise=noise,
        seeded=record["settings"].get("privacy.insecure_noise_seed", "unset") != "unset",
        finished=(folder / DONE_FILE).exists(),
        traffic=traffic,
        matching=traffic and _matching(traffic.from_start, traffic.sent),
        sent=_exchanged(sent, traffic.sent if traffic else None),
        received=_exchanged([matched, *received], traffic.received if traffic else None),
        agreed=Table(["term", "value"], [*_common_terms(manifest), *own_terms], 2),
        predicted=predicted,
        prediction=prediction,
        served=served,
        days=served and _days(served),
        importance=importance,
        importance_chart=importance and _importance_chart(importance),
        columns=_columns(manifest, importance),
    )


def _matching(from_start: bool, sent: dict[str, Tally]) -> str | None:
    """Under private matching, every message of IDs follows a request for blinded ones."""
    ids, blinded = (sent.get(kind, Tally()).messages for kind in (messages.IDS, messages.BLIND))
    if ids > blinded:
        return "plain"
    return "psi" if ids and from_start else None


def _sealed_items(manifest: SealedManifest) -> tuple[list[_Item], list[_Item]]:
    terms, counts = manifest.terms, manifest.terms.counts
    scores = _Item(
        "Rounded scores", (messages.SCORES,), counts.total, counted(terms.bits_per_row, "bit")
    )
    if terms.labels == "randomised":
        each = "one randomised label" if terms.label_epsilon else "its true label"
        return [scores], [_Item("Labels", (messages.LABELS,), counts.train, each)]
    return [scores, _Item("Masked sums, encrypted", (messages.SUMS,))], [
        _Item("Encrypted targets", (messages.TARGETS,), counts.train, "ciphertext"),
        _Item("Sums over all training rows", (messages.SUMS,)),
    ]


def _open_items(client: str, manifest: OpenManifest) -> tuple[list[_Item], list[_Item]]:
    terms, counts, offer = manifest.terms, manifest.terms.counts, manifest.offer
    each = counted(offer.width, "number")
    last = _Item("Last embeddings", (messages.HOLDOUT, messages.FINAL), counts.total, each)
    if not terms.plan.schedule.steps:
        return [last], []
    in_steps = counted(terms.measurements(client, offer) - offer.width, "number")
    sent = [
        _Item("First embeddings", (messages.FILL,), counts.train, each),
        _Item("Training steps", (messages.STEP,), counts.train, f"up to {in_steps}"),
    ]
    if terms.evaluations and terms.evaluated_rows:
        evaluated = counted(offer.width * len(terms.evaluations), "number")
        sent.append(_Item("Evaluations", (messages.EVALUATE,), terms.evaluated_rows, evaluated))
    replies = _Item("Replies to its steps", (messages.STEP,), counts.train, "what ε allows")
    if terms.plan.epsilon is None:
        replies = replies._replace(each="may reveal its label")
    return [*sent, last], [replies]


def _numbers(client: str, manifest: OpenManifest) -> int:
    """About one training row. `measurements` counts its first embedding or its last, not both."""
    terms, offer = manifest.terms, manifest.offer
    return terms.measurements(client, offer) + offer.width * (terms.plan.schedule.steps > 0)


def _exchanged(items: Sequence[_Item], tallies: dict[str, Tally] | None) -> Table:
    """Without `tallies`, it has what the terms alone tell."""
    header = ["what", "about each row", "rows"]
    if tallies is not None:
        named = {kind for item in items for kind in item.kinds}
        rest = tuple(kind for kind in tallies if kind not in named)
        items = [*items, _Item("Settings, set-up and receipts", rest, None, "")]
    rows = [[item.title, item.each, f"{item.rows:,}" if item.rows else ""] for item in items]
    if tallies is None:
        return Table(header, rows, 2)
    rows.append(["All", "", ""])
    for row, kinds in zip(rows, [*(item.kinds for item in items), tuple(tallies)], strict=True):
        found = [tallies[kind] for kind in kinds if kind in tallies]
        row += [f"{sum(t.messages for t in found):,}", size(sum(t.bytes for t in found))]
    return Table([*header, "messages", "bytes"], rows, 2)


def _common_terms(manifest: ClientManifest) -> list[list[str]]:
    terms, plan = manifest.terms, manifest.terms.privacy
    budget = "none: this run is not private"
    if plan.epsilon is not None:
        budget = f"ε = {plan.epsilon:.4g}, δ = {plan.delta:g}, against {terms.holds_against}"
    return [
        ["Run", terms.run],
        ["Method", terms.method],
        ["Rows", split_sizes(Rows.of(terms.counts))],
        ["Protection of the server's labels", budget],
    ]


def _sealed_terms(manifest: SealedManifest) -> list[list[str]]:
    terms = manifest.terms
    factors = (terms.rounds, "round"), (terms.scores, "score"), (terms.bits, "bit")
    return [
        ["Clients", ", ".join(terms.clients)],
        ["Channel for labels", terms.labels],
        ["Sent about each row", " × ".join(counted(*factor) for factor in factors)],
        ["This client's own cap", f"{counted(manifest.offer.bits_per_row, 'bit')} a row"],
    ]


def _open_terms(manifest: OpenManifest, noise: UploadPlan | None) -> list[list[str]]:
    terms = manifest.terms
    own = f"ε = {noise.epsilon:.4g}, δ = {noise.delta:g}" if noise else "none"
    return [
        ["Clients", ", ".join(terms.plan.clients)],
        ["Width of an embedding", f"{manifest.offer.width:,}"],
        ["Steps", f"{terms.plan.schedule.steps:,}"],
        ["Noise on this client's uploads", own],
    ]


def _days(served: Counts) -> Table:
    rows = [
        [day.day, f"{day.ids:,}", f"{day.versions:,}", f"{day.declined:,}"]
        for day in served.days[::-1][:_MOST_DAYS]
    ]
    return Table(["day", "IDs answered", "new versions sent", "turned away"], rows)


def _importance_chart(importance: OwnImportance) -> Bars:
    top = importance.columns[:_MOST_BARS]
    title = "Share of importance" + f", the first {len(top)}" * (len(importance.columns) > len(top))
    return Bars(title, [(column.name, column.share, share(column.share)) for column in top])


def _columns(manifest: ClientManifest, importance: OwnImportance | None) -> Table:
    shares = {column.name: column.share for column in importance.columns} if importance else {}
    rows = [
        [code.name, (code.reason and f"not used: {code.reason}") or code.kind]
        + [share(shares[code.name]) if code.name in shares else MISSING] * bool(shares)
        for code in manifest.preprocessing.columns
    ]
    return Table(["column", "read as", *["importance"] * bool(shares)], rows, 2)
