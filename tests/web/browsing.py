"""What an operator does in a browser."""

from tests.support import wait_until


def follow(control, **options):
    """Click a link or a button that leads to a page, and wait until that page and its scripts have loaded."""
    with control.page.expect_navigation():
        control.click(**options)


def open_without_refreshes(page, path):
    """Open a page and turn Live off, so that it shows no change that is made after this returns."""
    requests = []

    def note(request):
        requests.append(request)

    page.on("request", note)
    page.goto(path)
    page.evaluate("document.querySelector('#live')?.click()")
    page.remove_listener("request", note)
    for request in requests:
        request.response()  # On a slow machine, a refresh may have begun already.


def press(page, control, fill=None, answer=None):
    """Press the control with this accessible name. If it asks, fill in its fields by name and agree."""
    button = page.get_by_label(control, exact=True)
    if button.evaluate("button => button.tagName") == "SUMMARY":
        button.click()
        for name, value in (fill or {}).items():
            page.locator(f".menu[open] [name={name}]").fill(value)
        button = (
            page.get_by_role("button", name=answer) if answer else page.locator(".menu[open] form .primary")
        )
    follow(button)
    return page.get_by_role("status").inner_text()


def refresh(page):
    """Bring the page's next refresh forward, and wait until it has been answered."""
    asked = []
    page.once("request", lambda request: asked.append(request))
    wait_until(lambda: page.clock.fast_forward(1000) or page.wait_for_timeout(30) or asked)
    asked[0].response()
