//! Within a crate, files and folders depend downward only, and each type's methods are in its file.
//! Cargo sees to the crates.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use quote::ToTokens;
use syn::visit::{self, Visit};
use syn::{Item, UseTree};

/// From the crate's root.
type Module = Vec<String>;

/// What one file says, outside its tests.
#[derive(Default)]
struct Source {
    /// By the names that they get here.
    imports: BTreeMap<String, Vec<String>>,
    /// Those that it names, but for what it only passes on.
    paths: Vec<Vec<String>>,
    types: BTreeSet<String>,
    with_methods: BTreeSet<String>,
}

impl Source {
    fn import(&mut self, mut path: Vec<String>, tree: &UseTree, is_passed_on: bool) {
        let (last, name) = match tree {
            UseTree::Path(tree) => {
                path.push(tree.ident.to_string());
                return self.import(path, &tree.tree, is_passed_on);
            }
            UseTree::Group(group) => {
                let import = |tree| self.import(path.clone(), tree, is_passed_on);
                return group.items.iter().for_each(import);
            }
            UseTree::Glob(_) => return self.paths.push(path),
            UseTree::Name(tree) => (&tree.ident, &tree.ident),
            UseTree::Rename(tree) => (&tree.ident, &tree.rename),
        };
        path.push(last.to_string());
        self.paths.extend((!is_passed_on).then(|| path.clone()));
        self.imports.insert(name.to_string(), path);
    }
}

impl Visit<'_> for Source {
    fn visit_item(&mut self, item: &Item) {
        match item {
            _ if (item.to_token_stream().to_string()).starts_with("# [cfg (test)]") => return,
            Item::Use(item) => {
                let is_passed_on = !matches!(item.vis, syn::Visibility::Inherited);
                return self.import(Vec::new(), &item.tree, is_passed_on);
            }
            Item::Struct(item) => _ = self.types.insert(item.ident.to_string()),
            Item::Enum(item) => _ = self.types.insert(item.ident.to_string()),
            Item::Impl(item) if item.trait_.is_none() => {
                if let syn::Type::Path(of) = &*item.self_ty {
                    let name = &of.path.segments.last().unwrap().ident;
                    self.with_methods.insert(name.to_string());
                }
            }
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let names = Vec::from_iter(path.segments.iter().map(|each| each.ident.to_string()));
        self.paths.extend((names.len() > 1).then_some(names));
        visit::visit_path(self, path);
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

#[derive(Default)]
struct Crate(BTreeMap<Module, Source>);

impl Crate {
    fn add(&mut self, module: Module, text: &str) {
        let source = self.0.entry(module).or_default();
        source.visit_file(&syn::parse_file(text).unwrap());
    }

    fn read(&mut self, folder: &Path, parent: &[String]) {
        for path in fs::read_dir(folder).unwrap().map(|e| e.unwrap().path()) {
            let module = match path.file_stem().unwrap().to_str().unwrap() {
                "lib" | "mod" => parent.to_vec(),
                name => [parent, &[name.into()]].concat(),
            };
            match path.is_dir() {
                true => self.read(&path, &module),
                false => self.add(module, &fs::read_to_string(path).unwrap()),
            }
        }
    }

    /// The file that defines what `path` names in `module`, whichever others pass it on.
    fn resolve(&self, module: &[String], path: &[String]) -> Module {
        let Some((first, rest)) = path.split_first() else {
            return module.to_vec();
        };
        let child = [module, &path[..1]].concat();
        match (first.as_str(), self.0[module].imports.get(first)) {
            ("crate", _) => self.resolve(&[], rest),
            ("self", _) => self.resolve(module, rest),
            ("super", _) => self.resolve(&module[..module.len() - 1], rest),
            _ if self.0.contains_key(&child) => self.resolve(&child, rest),
            (_, Some(import)) if import[0] != *first => {
                self.resolve(module, &[import, rest].concat())
            }
            _ => module.to_vec(),
        }
    }

    /// The files and folders that depend on themselves. Seen from outside, a folder is one.
    fn circles(&self) -> BTreeSet<String> {
        let mut edges = BTreeSet::new();
        for (from, source) in &self.0 {
            for to in source.paths.iter().map(|path| self.resolve(from, path)) {
                let common = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
                let name = |module: &[String]| module[..module.len().min(common + 1)].join("/");
                edges.extend((*from != to).then(|| (name(from), name(&to))));
            }
        }
        loop {
            let (froms, tos): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
            let before = edges.len();
            edges.retain(|(from, to)| tos.contains(from) && froms.contains(to));
            if edges.len() == before {
                return edges.iter().map(|(a, b)| format!("{a} -> {b}")).collect();
            }
        }
    }

    fn stray_methods(&self) -> Vec<String> {
        let strays = self.0.iter().flat_map(|(module, source)| {
            let types = source.with_methods.difference(&source.types);
            types.map(move |name| format!("{name} in {}", module.join("/")))
        });
        strays.collect()
    }
}

#[test]
fn no_crate_has_a_circle_or_a_type_with_two_homes() {
    let (mut faults, mut files) = (Vec::new(), 0);
    for folder in fs::read_dir("..").unwrap().map(|e| e.unwrap().path()) {
        if folder.join("src").exists() && !folder.ends_with("suite") {
            let mut each = Crate::default();
            each.read(&folder.join("src"), &[]);
            files += each.0.len();
            let found = each.circles().into_iter().chain(each.stray_methods());
            faults.extend(found.map(|fault| format!("{}: {fault}", folder.display())));
        }
    }
    assert!(files > 100 && faults.is_empty(), "{faults:#?}");
}

#[test]
fn the_check_sees_through_exports_and_folders() {
    let mut all = Crate::default();
    for (path, text) in [
        (&[][..], "pub use a::A;"),
        (&["a"], "use crate::b::B; pub struct A;"),
        (&["b"], "pub use one::B;"),
        (&["b", "one"], "pub struct B;"),
        (&["b", "two"], "impl super::B { fn f(_: crate::A) {} }"),
        (&["c"], "use crate::A;"),
    ] {
        all.add(path.iter().map(|&name| name.into()).collect(), text);
    }
    assert_eq!(Vec::from_iter(all.circles()), ["a -> b", "b -> a"]);
    assert_eq!(all.stray_methods(), ["B in b/two"]);
}
