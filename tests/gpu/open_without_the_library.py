"""Prints what the driver alone makes of one of gpumem's IPC handles."""

from sharing_calls import Process, first_byte, share, try_open

exporter, importer, stranger = Process(), Process(), Process(GPUMEM_MODE="off")
_, handle = exporter(share)
error = stranger(try_open, handle)
assert 0 < error < 1000, "the driver opened it"
assert importer(first_byte, importer(try_open, handle)) == 7
assert stranger(first_byte, stranger(share)[0]) == 7, "the error stuck"
for process in (stranger, importer, exporter):
    process.end()
print(f"error {error}")
