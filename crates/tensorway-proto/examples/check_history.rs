//! Checks a history that the store's soak has recorded. Each line of the standard input has a key,
//! when the call began and ended, `wrote`, `may-have-written`, `read` or `saw`, and a number.

#[path = "../tests/store/history.rs"]
mod history;

use history::{Access, Event};

fn parse(line: &str) -> Option<Event> {
    let [key, began, ended, kind, value] = line.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let access = match (kind, value.parse().ok()?) {
        ("wrote", value) => Access::Wrote(value),
        ("may-have-written", value) => Access::MayHaveWritten(value),
        ("read", value) => Access::Read(value),
        ("saw", value) => Access::Saw(value != 0),
        _ => return None,
    };
    Some((key.to_owned(), began.parse().ok()?, ended.parse().ok()?, access))
}

fn main() -> Result<(), String> {
    let lines = std::io::stdin().lines().map(|line| line.map_err(|error| error.to_string()));
    let events =
        lines.map(|line| line.and_then(|line| parse(&line).ok_or(format!("cannot read {line:?}"))));
    history::check(&events.collect::<Result<Vec<_>, _>>()?)
}
