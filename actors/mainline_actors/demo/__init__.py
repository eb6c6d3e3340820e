"""`mainline-demo`: the night the scan starved cron, replayed in one shared pool and in nine queues."""


def main() -> None:
    # Imported here so that the shared pool's worker, which loads this package, does not load rich.
    from mainline_actors.demo.command import demo

    demo()
