from workshed.settings import load_settings


def test_empty_flag_does_not_override_the_file(tmp_path):
    config = tmp_path / "workshed.toml"
    config.write_text('[model]\nupstream = "http://backend.test/v1"\n')
    assert load_settings(config, model__upstream="").model.upstream == "http://backend.test/v1"
