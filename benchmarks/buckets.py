"""The way round that `reshape` of URLs spares: python buckets.py ENDPOINT download|upload|remove URL FOLDER"""

from __future__ import annotations

import sys

import s3fs


def main(endpoint: str, direction: str, url: str, folder: str) -> None:
    files = s3fs.S3FileSystem(endpoint_url=endpoint)
    if direction == "download":
        files.get(f"{url}/", f"{folder}/", recursive=True, batch_size=6)
    elif direction == "upload":
        files.put(f"{folder}/", f"{url}/", recursive=True, batch_size=6)
    elif files.exists(url):
        files.rm(url, recursive=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
