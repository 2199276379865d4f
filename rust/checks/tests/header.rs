//! `bridge/abi.h` is what cbindgen makes of the Rust tables.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::path::Path;
use std::{env, fs};

use quote::quote;
use rustc_hash::FxBuildHasher;
use syn::{Attribute, Item};

const HEADER: &str = "../../python/pinhold/torch/bridge/abi.h";
/// All that defines a type of the tables.
const FOLDERS: [&str; 3] = ["../bindings/src/torch_abi", "../core/src", "../symm/src"];

fn items_under(path: impl AsRef<Path>) -> Vec<Item> {
    let path = path.as_ref();
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        let sorted = BTreeSet::from_iter(entries.map(|entry| entry.unwrap().path()));
        sorted.into_iter().flat_map(items_under).collect()
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        let text = fs::read_to_string(path).unwrap();
        syn::parse_file(&text).unwrap().items
    } else {
        Vec::new()
    }
}

/// The struct that a use of `table!` declares, since cbindgen expands no macro.
fn expand_table(body: syn::File) -> String {
    let [Item::Struct(table), functions @ ..] = &body.items[..] else {
        panic!("a table starts with its struct");
    };
    let functions = functions.iter().map(|function| {
        let Item::Fn(function) = function else {
            panic!("only functions follow a table's struct");
        };
        let (name, parameters) = (&function.sig.ident, &function.sig.inputs);
        quote!(#name: extern "C" fn(#parameters) -> Status)
    });
    let (name, fields) = (&table.ident, table.fields.iter());
    quote!(#[repr(C)] struct #name { #(#fields,)* #(#functions,)* }).to_string()
}

fn generate() -> String {
    let items = FOLDERS.into_iter().flat_map(items_under);
    let declarations = items.filter_map(|item| match item {
        // cbindgen cannot read every default, and no table has a type with one.
        Item::Struct(item) if item.generics.type_params().any(|p| p.default.is_some()) => None,
        Item::Struct(_) | Item::Enum(_) | Item::Type(_) => Some(quote!(#item).to_string()),
        Item::Macro(item) if item.mac.path.is_ident("table") => {
            Some(expand_table(item.mac.parse_body().unwrap()))
        }
        _ => None,
    });
    let source = tempfile::NamedTempFile::new().unwrap();
    fs::write(&source, String::from_iter(declarations)).unwrap();

    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let builder = cbindgen::Builder::new().with_config(config);
    let bindings = builder.with_src(&source).generate().unwrap();
    let mut types = Vec::new();
    bindings.write(&mut types);
    let types = String::from_utf8(types).unwrap();
    let version = FxBuildHasher.hash_one(&types) as u32;
    format!("{types}\n#define PINHOLD_ABI_VERSION {version:#010x}\n")
}

#[test]
fn the_committed_header_is_current() {
    let header = generate();
    let is_current = fs::read_to_string(HEADER).is_ok_and(|committed| committed == header);
    if !is_current && env::var_os("UPDATE_ABI").is_some() {
        return fs::write(HEADER, header).unwrap();
    }
    assert!(
        is_current,
        "abi.h differs from the Rust tables: run UPDATE_ABI=1 cargo test -p pinhold-checks"
    );
}

/// cbindgen ignores module paths, and would take one of them for both.
#[test]
fn no_two_c_types_have_the_same_name() {
    let is_repr = |attribute: &Attribute| attribute.path().is_ident("repr");
    let mut names = BTreeSet::new();
    for item in FOLDERS.into_iter().flat_map(items_under) {
        let name = match item {
            Item::Struct(item) if item.attrs.iter().any(is_repr) => item.ident,
            Item::Enum(item) if item.attrs.iter().any(is_repr) => item.ident,
            _ => continue,
        };
        assert!(names.insert(name.clone()), "two C types are named {name}");
    }
}
