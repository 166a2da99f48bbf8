"""What a client measured on its own file before joining, in words and as a page."""

from statistics import fmean

from dpzv.report.rendering import render
from dpzv.report.wording import Bars, Table, counted
from dpzv.runs.audit_results import PartnerAudit
from dpzv.text import quote

_TRIALS = {
    "open": "from the uploads",
    "label_alone": "from the stand-in alone",
    "honest": "with an honest score",
    "steered": "with a steered score",
}
_MOST_BARS = 15


def findings(audit: PartnerAudit) -> list[str]:
    lines = []
    if opened := _figures(audit, "open"):
        noise = f", under noise of ε = {audit.upload_epsilon:g}" if audit.upload_epsilon else ""
        lines.append(f"From the uploads of method {audit.method}{noise}: {_spread(opened)}.")
    score = f"a score of {counted(audit.sealed.bits, 'bit')}" if audit.sealed else ""
    if honest := _figures(audit, "honest"):
        alone = _figures(audit, "label_alone")
        gains = {name: r2 - alone[name] for name, r2 in honest.items()}
        lines.append(
            f"An honest server whose label is like {quote(audit.stand_in or '')} gets "
            f"{score}. Beyond what that label tells, it gains {_spread(gains)}."
        )
    if steered := _figures(audit, "steered"):
        lines.append(
            f"A server that deviates, and steers {score} "
            f"towards one column of its choice, gets for that column: {_spread(steered)}."
        )
    return lines


def limits(audit: PartnerAudit) -> list[str]:
    lines = [
        f"The server is given the true cells of {audit.known:,} rows, and is scored on "
        f"{audit.rows - audit.known:,} others. R² is the share of a column's variance that it "
        "predicts: 0 is a guess, and 1 is exact.",
        "This is what these attacks reached, and no upper bound. A better attack, more known rows "
        "or the server's own columns may give more.",
    ]
    if audit.sealed is None:
        return [
            *lines,
            "The labels are coin flips, and the real plan may have other steps.",
        ]
    lines.append(
        "Steered figures are for one column at a time. Each took a whole score, and one run gives "
        f"at most {counted(audit.cap or 0, 'bit')} a row, which a server may also split among "
        "columns. It must lie about its labels, and the client cannot tell."
    )
    if audit.stand_in is None:
        return [
            *lines,
            "What an honest server learns depends on its label. To estimate that, name the column "
            "that is most like it, with --set audit.stand_in=COLUMN.",
        ]
    return [
        *lines,
        "The stand-in is cut into two classes and left out of the features. The real label will "
        "favour other columns, and fewer common rows or more clients will mean more noise.",
    ]


def columns_table(audit: PartnerAudit) -> Table:
    trials = {key: figures for key in _TRIALS if (figures := _figures(audit, key))}
    rows = [[name, *(f"{each[name]:.2f}" for each in trials.values())] for name in audit.columns]
    return Table(["R² of the column", *(_TRIALS[key] for key in trials)], rows)


def partner_audit_page(audit: PartnerAudit) -> str:
    charts = []
    for key in "open", "honest", "steered":
        ranked = sorted(_figures(audit, key).items(), key=lambda item: -item[1])[:_MOST_BARS]
        entries = [(name, r2, f"{r2:.2f}") for name, r2 in ranked]
        charts += [Bars(f"Highest R² {_TRIALS[key]}", entries, full=1.0)] * bool(entries)
    return render(
        "partner_audit.html",
        title=audit.party,
        audit=audit,
        findings=findings(audit),
        limits=limits(audit),
        columns=columns_table(audit),
        charts=charts,
    )


def _figures(audit: PartnerAudit, trial: str) -> dict[str, float]:
    found = {name: getattr(column, trial) for name, column in audit.columns.items()}
    return {name: r2 for name, r2 in found.items() if r2 is not None}


def _spread(figures: dict[str, float]) -> str:
    most = max(figures, key=figures.__getitem__)
    return (
        f"R² {fmean(figures.values()):.2f} on average, and highest for "
        f"{quote(most)}, with {figures[most]:.2f}"
    )
