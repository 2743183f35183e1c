from tests.console.browser import expect
from tests.support.server import KEY
from workshed import console


def test_only_static_files_are_served_without_key(server):
    for route in console.ROUTES:
        reply = server.request("GET", route.path, key=None)
        assert reply.status == 200
        assert "require-trusted-types-for 'script'" in reply.getheader("content-security-policy")
        assert server.request("GET", route.path, None, {"if-none-match": reply.getheader("etag")}, None).status == 304
    for path in ("/console/", "/console/../__init__.py", "/console/%2e%2e/__init__.py", "/console/../v1/files"):
        assert server.request("GET", path, key=None).status == 401


def test_key_is_stored_until_sign_out(signed_out_console):
    page = signed_out_console.page
    page.goto(signed_out_console.server.url)
    for invalid_key in ("wrong", "ключ"):
        page.get_by_label("API key").fill(invalid_key)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("Incorrect API key provided.")
    page.get_by_label("API key").fill(f" {KEY} ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("textbox", name="Task")).to_be_focused()
    page.reload()
    signed_out_console.get_button("Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert KEY not in page.evaluate("JSON.stringify(localStorage)")


def test_key_is_removed_from_url(console):
    assert console.page.url == f"{console.server.url}/"
    console.page.goto(f"{console.server.url}/#key=wrong")
    expect(console.page.get_by_role("alert")).to_contain_text("Incorrect API key")
    assert console.page.url == f"{console.server.url}/"
    assert console.page.evaluate("localStorage['workshed.key']") == KEY


def test_revoked_key_returns_to_sign_in(console):
    console.page.evaluate("localStorage['workshed.key'] = 'revoked'")
    console.page.get_by_role("link", name="Containers").click()
    expect(console.page.get_by_label("API key")).to_be_visible()


def test_theme_follows_system_until_overridden(console):
    root, light, dark = console.page.locator("html"), "rgb(255, 255, 255)", "rgb(23, 25, 24)"
    console.page.emulate_media(color_scheme="light")
    expect(root).to_have_css("background-color", light)
    console.page.emulate_media(color_scheme="dark")
    expect(root).to_have_css("background-color", dark)
    console.get_button("Switch between light and dark").click()
    console.page.reload()
    expect(root).to_have_css("background-color", light)
