// SPDX-License-Identifier: GPL-2.0

//! Reports, for people or for programs.

use std::{
    fmt::{Display, Write as _},
    io::{self, Write as _},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use lnd_proto::control::{Record, Value};
use serde_json::{Map, Value as Json, json};

pub type Object = Map<String, Json>;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    /// Writes one or the other to standard output.
    pub fn print(self, json: impl Into<Json>, text: impl Display) -> io::Result<()> {
        match self {
            Self::Text => write!(io::stdout(), "{text}"),
            Self::Json => writeln!(io::stdout(), "{}", json.into()),
        }
    }

    /// Writes a list of records, whose text is laid out like `lnetctl`'s.
    pub fn print_list(self, name: &str, records: Vec<Object>) -> io::Result<()> {
        let mut text = format!("{name}:{}\n", if records.is_empty() { " []" } else { "" });
        for record in &records {
            outline(record, "  - ", &mut text);
        }
        self.print(json!({ name: records }), text)
    }
}

fn outline(record: &Object, first_margin: &str, out: &mut String) {
    let blank = " ".repeat(first_margin.len());
    let mut margin = first_margin;
    for (name, value) in record.iter().filter(|it| !it.1.is_null()) {
        let _ = match value {
            Json::Object(_) => writeln!(out, "{margin}{name}:"),
            Json::String(text) if !text.contains(": ") => writeln!(out, "{margin}{name}: {text}"),
            _ => writeln!(out, "{margin}{name}: {value}"),
        };
        if let Json::Object(inner) = value {
            outline(inner, &format!("{blank}  "), out);
        }
        margin = &blank;
    }
}

pub fn fields(record: &dyn Record) -> Object {
    let mut object = Object::new();
    record.each_field(&mut |name, value| {
        let value = match value {
            Value::Absent => Json::Null,
            Value::Flag(flag) => flag.into(),
            Value::Number(number) => json!(number),
            Value::Text(text) => text.to_string().into(),
            Value::Nids(nids) => nids.iter().map(ToString::to_string).collect(),
            Value::Record(inner) => fields(inner).into(),
        };
        object.insert(name.into(), value);
    });
    object
}

/// A bar on standard error, if that is a terminal. `counts` is the template for what follows it.
pub fn progress_bar(len: u64, counts: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{wide_bar}} {counts}, {{eta}} left"));
    ProgressBar::new(len)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}
