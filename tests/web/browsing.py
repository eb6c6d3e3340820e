"""What an operator does in a browser."""

from tests.support import wait_until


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
    with page.expect_navigation():
        button.click()
    return page.get_by_role("status").inner_text()


def refresh(page):
    """Bring the page's next refresh forward, and wait until it has been answered."""
    asked = []
    page.once("request", lambda request: asked.append(request))
    wait_until(lambda: page.clock.fast_forward(1000) or page.wait_for_timeout(30) or asked)
    asked[0].response()
