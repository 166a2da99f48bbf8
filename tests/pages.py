"""A report's page, as a test reads it."""

from html.parser import HTMLParser

# As mathtext, the part between the dollar signs is an error.
AWKWARD = '_<script>"x"</script> $\\nope{$ & 銀行'


class Page(HTMLParser):
    """Parsing checks that the page runs nothing, fetches nothing, and says where it must stay."""

    def __init__(self, path, keeper="the server"):
        super().__init__()
        self.text, self.pictures, self.widths, self.alarms = "", [], [], 0
        self.feed(path.read_text(encoding="utf-8"))
        assert f"stay with {keeper}" in self.text
        assert "url(" not in self.text

    def handle_starttag(self, tag, attributes):
        found = dict(attributes)
        assert tag not in ("script", "link", "iframe", "object", "a")
        assert found.get("src", "data:").startswith("data:")
        self.alarms += found.get("class") == "alarm"
        if tag == "img":
            self.pictures.append(found["alt"])
        if tag == "i":
            self.widths.append(found["style"])

    def handle_data(self, data):
        if data.strip():
            self.text += " ".join(data.split()) + "|"
