//! What a store's clients and units say to each other.

use tensorway_proto::store::{Column, StoreReply, StoreRequest};

use crate::wire::framed;

/// A column is refused, or a unit can look up the form and the size of each of its values.
fn column(column: &Column) -> bool {
    let Ok(bytes) = column.measure() else { return false };
    for value in 0..column.lens.len() {
        let form = if column.form_of.is_empty() { 0 } else { column.form_of[value] };
        assert!(form == Column::FREED || (form as usize) < column.forms.len());
    }
    assert_eq!(u128::from(bytes), column.lens.iter().map(|&len| u128::from(len)).sum());
    true
}

pub fn store(bytes: &[u8]) -> bool {
    postcard::from_bytes(bytes).is_ok_and(|decoded| column(&decoded))
        | framed::<StoreRequest>(bytes)
        | framed::<StoreReply>(bytes)
}
