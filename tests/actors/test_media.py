import gzip
import hashlib

from mainline_actors.media import media_process_asset


def test_an_asset_is_compressed_under_the_name_of_its_content(mainline, database):
    media_process_asset(1)
    media_process_asset(1)

    content = (mainline.folder / "uploads/icon.svg").read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    [served] = (mainline.folder / "public").iterdir()
    assert (served.name, gzip.decompress(served.read_bytes())) == (f"{digest}.gz", content)
    assert database.query("SELECT sha256 FROM mainline.assets WHERE id = 1") == [(digest,)]
