import io
import zipfile

from tests.console.browser import expect
from tests.support.scripted_model import build_shell_reply
from tests.support.strict import build_shell_tool


def build_manifest(description):
    return f"---\nname: tidy\ndescription: {description}\n---\nSweep up.\n"


def test_skill_lifecycle(console, model, tmp_path):
    page = console.page
    (tmp_path / "tidy" / "scripts").mkdir(parents=True)
    (tmp_path / "tidy" / "SKILL.md").write_text(build_manifest("Tidies <b>up</b>."))
    (tmp_path / "tidy" / "scripts" / "sweep.sh").write_text("true")
    second_zip = io.BytesIO()
    with zipfile.ZipFile(second_zip, "w") as bundle:
        bundle.writestr("tidy/SKILL.md", build_manifest("Tidies better."))

    page.get_by_role("link", name="Skills").click()
    console.choose_files("Add zip", {"broken.zip": b"not a zip"})
    expect(page.get_by_role("alert")).to_contain_text("zip")
    console.choose_files("Add folder", tmp_path / "tidy")
    expect(page.locator("main table")).to_contain_text("Tidies <b>up</b>.")
    _, downloaded_zip = console.download_file(console.get_button("Download tidy"))
    assert "tidy/scripts/sweep.sh" in zipfile.ZipFile(io.BytesIO(downloaded_zip)).namelist()

    console.get_button("Versions of tidy").click()
    console.choose_files("Add version from zip", {"tidy.zip": second_zip.getvalue()})
    console.get_button("Make default").click()
    expect(page.locator("main table")).to_contain_text("Tidies better.")
    console.get_button("Delete version 1").click()
    console.get_button("Delete").click()
    expect(page.get_by_role("dialog").locator("tbody tr")).to_have_count(1)
    page.keyboard.press("Escape")

    page.get_by_role("link", name="New task").click()
    console.get_button("Skills").click()
    page.get_by_role("checkbox", name="tidy").check()
    console.get_button("Done").click()
    model.queue_replies("Done.")
    console.submit_task(model)
    console.expect_status("Completed")
    assert "Tidies better." in model.prompt_text

    page.get_by_role("link", name="Skills").click()
    console.get_button("Delete tidy").click()
    console.get_button("Delete").click()
    expect(page.locator("main")).to_contain_text("No skills yet.")


def test_container_lifecycle(console, model, create_response, client):
    page = console.page
    page.get_by_role("link", name="Containers").click()
    console.get_button("New container").click()
    page.get_by_label("Name", exact=True).fill("bench")
    page.get_by_label("Allowed domains").fill("allowed.test")
    console.get_button("Create").click()
    expect(page.locator(".definitions")).to_contain_text("allowed.test")
    container_id = page.url.rpartition("/")[2]
    console.choose_files("Upload", {"a.txt": b"a", "b.txt": b"b"})
    console.get_button("Delete a.txt").click()
    console.get_button("Keep").click()
    console.get_button("Delete b.txt").click()
    console.get_button("Delete").click()
    expect(page.locator(".rows .name")).to_have_text(["a.txt"])

    model.queue_replies("Ready.", build_shell_reply("cat *.txt > both"), "Done.")
    console.open_response(create_response(tools=[build_shell_tool(container_id)]))
    console.expect_status("Completed")
    console.choose_files("Files", {"c.txt": b"c"})
    console.submit_task(model)
    console.expect_status("Completed", turn=1)
    sizes = {file.path: file.bytes for file in client.containers.files.list(container_id)}
    assert sizes["/mnt/data/both"] == 2

    page.get_by_role("link", name="Containers").click()
    console.get_button("Delete container bench").click()
    console.get_button("Delete").click()
    expect(page.get_by_role("link", name="bench")).to_have_count(0)
    page.go_back()
    expect(page.get_by_role("tab")).to_have_text(["Usage"])
