"""Makes an uploaded asset ready to serve."""

import gzip
import hashlib
import uuid

from mainline_actors.routing import actor
from mainline_actors.storage import files_folder, transaction


@actor
def media_process_asset(asset_id: int) -> None:
    """Compress the asset into public/, named after its content."""
    with transaction() as db:
        db.execute("SELECT path FROM mainline.assets WHERE id = %s", (asset_id,))
        asset = db.fetchone()
        if asset is None:
            return  # Deleted since the job was sent.
        (path,) = asset
        content = (files_folder() / path).read_bytes()
        digest = hashlib.sha256(content).hexdigest()

        public = files_folder() / "public"
        public.mkdir(exist_ok=True)
        draft = public / f".{uuid.uuid4()}"  # Renamed when whole, so nobody is served half a file.
        draft.write_bytes(gzip.compress(content))
        draft.replace(public / f"{digest}.gz")
        db.execute("UPDATE mainline.assets SET sha256 = %s WHERE id = %s", (digest, asset_id))
