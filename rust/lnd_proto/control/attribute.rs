// SPDX-License-Identifier: GPL-2.0

//! Records as runs of netlink attributes, one for each field.
//!
//! A field that is absent has its default, and an attribute that is unknown is ignored, so records
//! can grow.

use core::fmt::{self, Write};

use crate::{wire::Writer, NetworkName, Nid};

const HEADER: usize = 4;
const NESTED: u16 = 1 << 15;
/// The longest record that is inside another.
const MAX_NESTED: usize = 256;

/// The value of a field, for display.
pub enum Value<'a> {
    /// It is not set.
    Absent,
    /// Yes or no.
    Flag(bool),
    /// An integer.
    Number(i128),
    /// A name or a sentence.
    Text(&'a dyn fmt::Display),
    /// Some nodes.
    Nids(&'a [Nid]),
    /// More fields.
    Record(&'a dyn Record),
}

/// Named fields.
pub trait Record {
    /// Gives each to `visit`, in order.
    fn each_field(&self, visit: &mut dyn FnMut(&'static str, Value<'_>));

    /// Writes them as attributes.
    fn write(&self, out: &mut Writer<'_>);

    /// Reads attributes, unless one has the wrong form.
    fn read(attributes: &[u8]) -> Option<Self>
    where
        Self: Sized;
}

/// What a field can be.
pub trait Field: Sized {
    /// Writes it as the attribute `id`.
    fn put(&self, id: u16, out: &mut Writer<'_>);

    /// Reads it from an attribute's payload.
    fn get(payload: &[u8]) -> Option<Self>;

    /// Shows it.
    fn value(&self) -> Value<'_>;
}

fn put_header(id: u16, len: usize, out: &mut Writer<'_>) {
    out.bytes(&((HEADER + len) as u16).to_ne_bytes());
    out.bytes(&id.to_ne_bytes());
}

fn put_bytes(id: u16, payload: &[u8], out: &mut Writer<'_>) {
    put_header(id, payload.len(), out);
    let padding = payload.len().wrapping_neg() % HEADER;
    out.bytes(payload);
    out.bytes([0; HEADER].get(..padding).unwrap_or_default());
}

/// Splits off the first attribute: its id, its payload, and the rest.
pub fn split(attributes: &[u8]) -> Option<(u16, &[u8], &[u8])> {
    let &[a, b, c, d] = attributes.first_chunk()?;
    let (len, id) = (
        u16::from_ne_bytes([a, b]).into(),
        u16::from_ne_bytes([c, d]),
    );
    let payload = attributes.get(HEADER..len)?;
    let rest = attributes.get(usize::next_multiple_of(len, HEADER)..);
    Some((id & !NESTED, payload, rest.unwrap_or_default()))
}

macro_rules! numbers {
    ($($type:ty),+) => {$(
        impl Field for $type {
            fn put(&self, id: u16, out: &mut Writer<'_>) {
                put_bytes(id, &self.to_ne_bytes(), out);
            }

            fn get(payload: &[u8]) -> Option<Self> {
                payload.try_into().ok().map(Self::from_ne_bytes)
            }

            fn value(&self) -> Value<'_> {
                Value::Number((*self).into())
            }
        }
    )+};
}

numbers!(u8, u16, u32, u64, i32);

macro_rules! names {
    ($($type:ident),+) => {$(
        impl Field for $type {
            fn put(&self, id: u16, out: &mut Writer<'_>) {
                self.0.put(id, out);
            }

            fn get(payload: &[u8]) -> Option<Self> {
                Field::get(payload).map(Self)
            }

            fn value(&self) -> Value<'_> {
                Value::Text(self)
            }
        }
    )+};
}

names!(Nid, NetworkName);

impl Field for bool {
    fn put(&self, id: u16, out: &mut Writer<'_>) {
        if *self {
            put_bytes(id, &[], out);
        }
    }

    fn get(_: &[u8]) -> Option<Self> {
        Some(true)
    }

    fn value(&self) -> Value<'_> {
        Value::Flag(*self)
    }
}

impl<T: Field> Field for Option<T> {
    fn put(&self, id: u16, out: &mut Writer<'_>) {
        if let Some(field) = self {
            field.put(id, out);
        }
    }

    fn get(payload: &[u8]) -> Option<Self> {
        T::get(payload).map(Some)
    }

    fn value(&self) -> Value<'_> {
        self.as_ref().map_or(Value::Absent, T::value)
    }
}

impl<R: Record> Field for R {
    fn put(&self, id: u16, out: &mut Writer<'_>) {
        let mut buffer = [0; MAX_NESTED];
        let mut nested = Writer::new(&mut buffer);
        self.write(&mut nested);
        put_bytes(id | NESTED, nested.finish().unwrap_or_default(), out);
    }

    fn get(payload: &[u8]) -> Option<Self> {
        R::read(payload)
    }

    fn value(&self) -> Value<'_> {
        Value::Record(self)
    }
}

/// A string that is cut off at `N` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Text<const N: usize> {
    bytes: [u8; N],
    len: usize,
}

impl<const N: usize> Text<N> {
    /// How `what` is displayed.
    pub fn of(what: impl fmt::Display) -> Self {
        let mut this = Self::default();
        // An error only says that it has been cut off.
        let _ = write!(this, "{what}");
        this
    }

    /// The string.
    pub fn as_str(&self) -> &str {
        core::str::from_utf8(self.bytes.get(..self.len).unwrap_or_default()).unwrap_or_default()
    }
}

impl<const N: usize> Default for Text<N> {
    fn default() -> Self {
        let bytes = [0; N];
        Self { bytes, len: 0 }
    }
}

impl<const N: usize> Write for Text<N> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = self.bytes.get_mut(self.len..).unwrap_or_default();
        let fits = (0..=room.len().min(text.len())).rfind(|&len| text.is_char_boundary(len));
        let fits = fits.unwrap_or(0);
        for (place, byte) in room.iter_mut().zip(text.bytes().take(fits)) {
            *place = byte;
        }
        self.len += fits;
        (fits == text.len()).then_some(()).ok_or(fmt::Error)
    }
}

impl<const N: usize> fmt::Display for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl<const N: usize> Field for Text<N> {
    fn put(&self, id: u16, out: &mut Writer<'_>) {
        put_bytes(id, self.as_str().as_bytes(), out);
    }

    fn get(payload: &[u8]) -> Option<Self> {
        core::str::from_utf8(payload).ok().map(Self::of)
    }

    fn value(&self) -> Value<'_> {
        Value::Text(self)
    }
}

/// A short list of nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Nids {
    items: [Nid; Self::MAX],
    len: usize,
}

impl Nids {
    /// The most that it holds. Collecting leaves out the rest.
    pub const MAX: usize = 32;
}

impl FromIterator<Nid> for Nids {
    fn from_iter<I: IntoIterator<Item = Nid>>(nids: I) -> Self {
        let mut this = Self::default();
        for (place, nid) in this.items.iter_mut().zip(nids) {
            *place = nid;
            this.len += 1;
        }
        this
    }
}

impl core::ops::Deref for Nids {
    type Target = [Nid];

    fn deref(&self) -> &[Nid] {
        self.items.get(..self.len).unwrap_or_default()
    }
}

impl Field for Nids {
    fn put(&self, id: u16, out: &mut Writer<'_>) {
        put_header(id, size_of_val::<[Nid]>(self), out);
        for nid in self.iter() {
            out.bytes(&nid.0.to_ne_bytes());
        }
    }

    fn get(payload: &[u8]) -> Option<Self> {
        let nids = payload.chunks(size_of::<Nid>());
        (nids.len() <= Self::MAX).then(|| nids.map(Nid::get).collect())?
    }

    fn value(&self) -> Value<'_> {
        Value::Nids(self)
    }
}

/// Declares records. The number before a field is that of its attribute, and never changes.
macro_rules! records {
    ($($(#[$meta:meta])* $name:ident {
        $($(#[$field_meta:meta])* $id:literal $field:ident: $type:ty,)*
    })+) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)*
        }

        impl $crate::control::Record for $name {
            fn each_field(&self, visit: &mut dyn FnMut(&'static str, $crate::control::Value<'_>)) {
                $(visit(stringify!($field), $crate::control::Field::value(&self.$field));)*
            }

            fn write(&self, out: &mut $crate::wire::Writer<'_>) {
                $($crate::control::Field::put(&self.$field, $id, out);)*
            }

            fn read(mut attributes: &[u8]) -> Option<Self> {
                let mut this = Self::default();
                while !attributes.is_empty() {
                    let (id, payload, rest) = $crate::control::attribute::split(attributes)?;
                    attributes = rest;
                    $(if id == $id {
                        this.$field = $crate::control::Field::get(payload)?;
                    })*
                }
                Some(this)
            }
        }
    )+};
}

/// Declares an enum of records. The number before each is its netlink command.
macro_rules! commands {
    ($(#[$meta:meta])* $name:ident {
        $($(#[$variant_meta:meta])* $id:literal $variant:ident($record:ty),)+
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(clippy::large_enum_variant)]
        pub enum $name {
            $($(#[$variant_meta])* $variant($record),)+
        }

        impl $name {
            /// Every command.
            pub const COMMANDS: &[u8] = &[$($id),+];

            /// Its command and its fields.
            pub fn parts(&self) -> (u8, &dyn $crate::control::Record) {
                match self {
                    $(Self::$variant(record) => ($id, record),)+
                }
            }

            /// Reads the attributes that came with `command`.
            pub fn decode(command: u8, attributes: &[u8]) -> Option<Self> {
                match command {
                    $($id => $crate::control::Record::read(attributes).map(Self::$variant),)+
                    _ => None,
                }
            }
        }
    };
}

pub(crate) use {commands, records};
