"""Direct access to a test bucket, as by a tool that knows nothing of our metadata or leases."""

from concurrent.futures import ThreadPoolExecutor

from obstore.store import S3Store

from rllib_lite.storage.places import place


def client(address):
    """An obstore client whose keys are relative to `address`."""
    where = place(address)
    return S3Store(where.bucket, prefix=where.key, client_options={"allow_http": True})


def contents(address):
    """The bytes of every object below `address`, by name."""
    store = client(address)
    names = [listed["path"] for listed in store.list().collect()]
    return {name: bytes(store.get(name).bytes()) for name in names}


def upload(folder, address):
    """Copy the local `folder` to `address`, and return that."""
    store = client(address)
    files = [path for path in folder.rglob("*") if path.is_file()]

    def put(path):
        store.put(str(path.relative_to(folder)), path.read_bytes())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(put, files))
    return address


def download(address, folder):
    """Copy all objects below `address` to the local `folder`, and return that."""
    for name, content in contents(address).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
