"""Time ID matching, private and plain, between the server and one client in this process."""

import argparse
import time

from dpzv.data.dataset import make_keys
from dpzv.report.terminal import say_table
from dpzv.transport.messages import BLIND
from dpzv.vertical.matching import Matching, send_keys


def time_matching(count, private):
    """Each side has `count` IDs, 90% of them common. Returns CPU seconds by side, and bytes."""
    ours = make_keys(f"c{number:09}" for number in range(count))
    theirs = make_keys(f"c{number + count // 10:09}" for number in range(count))
    seconds = {"server": 0.0, "client": 0.0}

    def timed(side, work, *arguments):
        start = time.process_time()
        value = work(*arguments)
        seconds[side] += time.process_time() - start
        return value

    server, client = Matching(ours, private), send_keys(theirs, private)
    messages = [timed("client", next, client)]
    if messages[0].kind == BLIND:
        messages.append(timed("server", lambda: server.blinded))
        messages.append(timed("client", client.send, messages[-1]))
    timed("server", server.receive, "client", messages[-1])
    if timed("server", server.common) != ours[count // 10 :]:
        raise RuntimeError("the matching is not exact")
    return seconds, sum(t.numel() for message in messages for t in message.tensors.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, nargs="+", default=[100_000, 1_000_000])
    rows = []
    for count in parser.parse_args().ids:
        for name in "psi", "plain":
            seconds, size = time_matching(count, name == "psi")
            times = (f"{s:.2f}" for s in (*seconds.values(), sum(seconds.values())))
            rows.append([name, f"{count:,}", *times, f"{size / 1e6:.1f}"])
    say_table(["matching", "IDs", "server, s", "client, s", "in all, s", "MB"], rows)


if __name__ == "__main__":
    main()
