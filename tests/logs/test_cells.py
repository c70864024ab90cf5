"""Numbers, times and ids in a log's cells are read rightly, or refused with the cause."""

import json
from datetime import date, timedelta

import pytest

from rllib_lite.errors import InputError


@pytest.fixture
def read_obs(write, read_pieces):
    def read(cell, delimiter=",", reward="1"):
        header = delimiter.join(["obs", "action", "reward", "terminated"])
        row = delimiter.join([f'"{cell}"', "0", reward, "1"])
        (piece,) = read_pieces(write(header, row))
        return piece.obs[0][0].tolist()

    return read


@pytest.fixture
def read_order(write, read_pieces):
    """The positions in the file of one episode's rows, in the order in which they are read."""

    def read(*times):
        rows = [f'1,"{time}",{position},0,1' for position, time in enumerate(times)]
        pieces = read_pieces(write("episode,time,obs,action,reward", *rows))
        return [int(position) for piece in pieces for position in piece.obs[0][:, 0]]

    return read


@pytest.mark.parametrize(
    ("cell", "numbers"),
    [
        ("[np.float32(0.5), np.float64(-1.5e-3)]", [0.5, -0.0015]),
        ("(np.int64(1), np.uint8(2))", [1, 2]),
        ("np.float32(0.5)", [0.5]),
        ("[np.True_, np.False_]", [1, 0]),
        ("array([0.5, 1. ], dtype=float32)", [0.5, 1]),
        ("array([[1, 2],\n       [3, 4]], shape=(2, 2), dtype=int32)", [1, 2, 3, 4]),
        ("[array([1.], dtype=float32), array([2.], dtype=float32)]", [1, 2]),
        ("tensor([0.5000, 1.5000], device='cuda:0', grad_fn=<AddBackward0>)", [0.5, 1.5]),
        ("tensor(2, dtype=torch.int32)", [2]),
        ("[ 0.5 -1. ]", [0.5, -1]),
        ("[0,5]", [0, 5]),
        ("[[1,2], [3,4]]", [1, 2, 3, 4]),
        ("[0,5 1,5]", [0.5, 1.5]),
    ],
)
def test_printed_numbers(read_obs, cell, numbers):
    assert read_obs(cell) == numbers


@pytest.mark.parametrize(
    ("cell", "numbers"),
    [
        ("[0,5 1,5]", [0.5, 1.5]),
        ("[0,5; -1]", [0.5, -1]),
        ("[0,5, 1,5]", [0.5, 1.5]),
        ("[1,250 2,5e-1]", [1.25, 0.25]),
        ("[[0,5 1] [2 3,5]]", [0.5, 1, 2, 3.5]),
        ("[0, 5]", [0, 5]),
        ("[0.5,1]", [0.5, 1]),
    ],
)
def test_lists_in_a_file_with_decimal_commas(read_obs, cell, numbers):
    assert read_obs(cell, ";", reward="1,5") == numbers


@pytest.mark.parametrize(
    ("cell", "delimiter"),
    [
        ("[0,5]", ";"),
        ("[0,5,1,5]", ";"),
        ("[1.234,5 2,5]", ";"),
        ("[0,5, 1,5]", ","),
        ("[1,2; 3,4]", ","),
    ],
)
def test_commas_with_two_readings_are_refused(read_obs, cell, delimiter):
    with pytest.raises(InputError, match=r"line 2: obs is .* could be a decimal mark"):
        read_obs(cell, delimiter)


def test_decimal_points_elsewhere_settle_the_commas_of_a_list(read_obs):
    assert read_obs("[0,5]", ";", reward="1.5") == [0, 5]


def test_an_array_that_was_printed_in_part_is_refused(read_obs):
    with pytest.raises(InputError, match="numbers that were not printed"):
        read_obs("array([0., 1., ..., 8., 9.], shape=(2000,))")


@pytest.mark.parametrize(
    ("summer", "winter"),
    [
        ("CEST", "CET"),
        ("EDT", "EST"),
        ("CDT", "CST"),
        ("BST", "GMT"),
        ("+02:00", "+01:00"),
        ("UTC+2", "UTC+1"),
        ("GMT-0400 (Eastern Daylight Time)", "GMT-0500 (Eastern Standard Time)"),
        ("+0200 CEST", "+0100 CET"),
    ],
)
@pytest.mark.parametrize("day", ["2026-10-25", "25.10.2026", "25 Oct 2026"])
def test_times_keep_their_order_when_the_clocks_go_back(read_order, day, summer, winter):
    clocks = [f"02:20 {summer}", f"02:45 {summer}", f"02:10 {winter}", f"02:35 {winter}"]
    assert read_order(*(f"{day} {clock}" for clock in clocks)) == [0, 1, 2, 3]


@pytest.mark.parametrize("zones", [("IST", "GMT"), ("XYZT", "XYT"), ("CST", "JST"), ("CET", "")])
def test_zones_that_cannot_be_compared_are_refused(read_order, zones):
    with pytest.raises(InputError, match=f"line 3: .*{zones[0]}.* their order is not certain"):
        read_order(*(f"2026-10-25 02:20 {zone}" for zone in zones))


def test_one_zone_need_not_be_known(read_order):
    assert read_order("2026-10-25 02:20 IST", "2026-10-25 02:10 IST") == [1, 0]


@pytest.mark.parametrize("form", ["%d.%m.%Y 09:00", "%d/%m/%Y", "%m/%d/%Y 9:00 AM", "%d-%m-%Y"])
def test_any_row_settles_the_order_of_day_and_month(read_order, form):
    days = [date(2026, 2, 27) + timedelta(days) for days in range(6)]
    assert read_order(*(day.strftime(form) for day in reversed(days))) == [5, 4, 3, 2, 1, 0]


def test_a_row_of_another_file_settles_it_too(write, read_pieces, tmp_path):
    header = "episode,time,obs,action,reward"
    write(header, "1,11.03.2026,0,0,1", "1,12.03.2026,1,0,1", name="logs/a.csv")
    write(header, "1,13.03.2026,2,0,1", name="logs/b.csv")
    (piece,) = read_pieces(str(tmp_path / "logs"))
    assert piece.obs[0][:, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["11.03.2026", "12.03.2026"], "no date in the column shows whether the day or the month"),
        (["13/03/2026", "03/14/2026", "03/04/2026"], "has both 13/03/2026 and 03/14/2026"),
        (["13.03.26 09:00 +0100", "14.03.26 09:00 +0100"], "a time whose month is clear"),
    ],
)
def test_dates_that_nothing_settles_are_refused(read_order, times, message):
    with pytest.raises(InputError, match=message):
        read_order(*times)


def test_an_episode_id_is_the_same_however_it_is_spelled(write, read_pieces):
    ids = [1, 1.0, "1", "1.0", "\uff11", "01", "01"]
    rows = [
        json.dumps({"episode": episode, "step": step, "obs": step, "action": 0, "reward": 0})
        for step, episode in enumerate(ids)
    ]
    pieces = read_pieces(write(*rows, name="log.jsonl"))
    assert [piece.obs[0][:, 0].tolist() for piece in pieces] == [[0, 1, 2, 3, 4], [5, 6]]


def test_a_spreadsheets_error_is_no_episode_id(write, read_pieces, caplog):
    rows = ["1,0,0,0,1", "1,1,1,0,1", "#REF!,2,2,0,1", "#REF!,3,9,0,1", "2,0,5,0,1"]
    (piece,) = read_pieces(write("episode,step,obs,action,reward", *rows))
    assert piece.obs[0][:, 0].tolist() == [0, 1]
    assert "2 rows with a missing or infinite value" in caplog.text
