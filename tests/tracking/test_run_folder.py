"""The run folder's record of progress."""

from concurrent.futures import ThreadPoolExecutor

from oarlock.tracking.run_folder import RunFolder


def test_two_threads_lose_none_of_each_others_progress(tmp_path):
    folder = RunFolder(tmp_path)

    def count_in(field):
        for number in range(1, 101):
            folder.update_progress(**{field: number})

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(count_in, ["saved", "pass_limits"]))
    progress = folder.read_progress()
    assert (progress.saved, progress.pass_limits) == (100, 100)
