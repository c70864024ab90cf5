"""What other tools do to a bucket. They know nothing of our metadata, leases or journals."""

from concurrent.futures import ThreadPoolExecutor

from obstore.store import S3Store

from rllib_lite.storage.places import place


def client(address):
    where = place(address)
    return S3Store(where.bucket, prefix=where.key, client_options={"allow_http": True})


def contents(address):
    store = client(address)
    return {own["path"]: bytes(store.get(own["path"]).bytes()) for own in store.list().collect()}


def upload(folder, address):
    store, files = client(address), [path for path in folder.rglob("*") if path.is_file()]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda own: store.put(str(own.relative_to(folder)), own.read_bytes()), files))
    return address


def download(address, folder):
    for name, content in contents(address).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
