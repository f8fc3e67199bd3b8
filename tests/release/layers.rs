//! The compiler keeps the crates in layers. These tests do the same for the files inside each crate.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Attribute, ImplItem, Item, UseTree, Visibility};

use crate::support::in_project;

/// A path as it is written, or that of a module from its crate's root.
type Segments = Vec<String>;

/// For each file, the others that it depends on, each with one path that shows it.
type Dependencies<'a> = BTreeMap<&'a Path, BTreeMap<&'a Path, String>>;

#[derive(Default)]
struct Module {
    file: PathBuf,
    /// The names that its `use` items bring in, public or not.
    imports: BTreeMap<String, Segments>,
    /// The paths in its code and in its private `use` items.
    mentions: Vec<Segments>,
}

/// A crate's modules, without those of its tests.
struct Crate(BTreeMap<Segments, Module>);

impl Crate {
    fn read(source: &Path) -> Self {
        let mut modules = Self(BTreeMap::new());
        modules.read_file(Vec::new(), &source.join("lib.rs"), source);
        modules
    }

    /// `folder` holds the files of the module's children.
    fn read_file(&mut self, path: Segments, file: &Path, folder: &Path) {
        let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
        self.read_items(path, syn::parse_file(&text).unwrap().items, file, folder);
    }

    fn read_items(&mut self, path: Segments, items: Vec<Item>, file: &Path, folder: &Path) {
        let mut module = Module { file: file.into(), ..Module::default() };
        for item in items.into_iter().filter(|item| !is_for_tests(item)) {
            match item {
                Item::Mod(child) => {
                    let name = child.ident.to_string();
                    let (path, folder) = ([&path[..], std::slice::from_ref(&name)].concat(), folder.join(&name));
                    let own_file = Some(folder.with_extension("rs")).filter(|file| file.exists());
                    match child.content {
                        Some((_, items)) => self.read_items(path, items, file, &folder),
                        None => self.read_file(path, &own_file.unwrap_or(folder.join("mod.rs")), &folder),
                    }
                }
                Item::Use(item) => module.import(&item.tree, Vec::new(), matches!(item.vis, Visibility::Inherited)),
                Item::Impl(mut item) => {
                    item.items.retain(|member: &ImplItem| !is_for_tests(member));
                    module.scan(item.to_token_stream());
                }
                item => module.scan(item.to_token_stream()),
            }
        }
        self.0.insert(path, module);
    }

    /// The module that defines what `path` names, as seen from `start`. `None` for a local name, for another crate's
    /// item, and for a module itself.
    fn resolve(&self, start: &Segments, path: &[String]) -> Option<Segments> {
        let mut at = start.clone();
        for (index, name) in path.iter().enumerate() {
            let (child, rest) = ([&at[..], std::slice::from_ref(name)].concat(), &path[index + 1..]);
            let import = self.0[&at].imports.get(name).filter(|import| import[..] != [name.clone()]);
            match (name.as_str(), import) {
                ("crate", _) => at.clear(),
                ("super", _) => drop(at.pop()),
                ("self", _) => {}
                // A function may have the name of a module, and then ends the path.
                _ if self.0.contains_key(&child) && !(rest.is_empty() && import.is_some()) => at = child,
                (_, Some(import)) if import[0] != *name || rest.is_empty() && self.0.contains_key(&child) => {
                    return self.resolve(&at, &[import, rest].concat());
                }
                (_, Some(_)) => return None,
                _ => return (index > 0).then_some(at),
            }
        }
        None
    }

    fn dependencies(&self) -> Dependencies<'_> {
        let mut dependencies = Dependencies::new();
        for (path, module) in &self.0 {
            for mention in &module.mentions {
                let file = self.resolve(path, mention).map(|other| self.0[&other].file.as_path());
                if let Some(file) = file.filter(|file| *file != module.file) {
                    dependencies.entry(&module.file).or_default().entry(file).or_insert(mention.join("::"));
                }
            }
        }
        dependencies
    }

    /// Cycles that share no dependency, the shortest first. Each file is followed by the path that leads to the next.
    fn cycles(&self, root: &Path) -> Vec<String> {
        let (mut dependencies, mut cycles) = (self.dependencies(), Vec::new());
        while let Some(cycle) =
            dependencies.keys().filter_map(|file| shortest_cycle(&dependencies, file)).min_by_key(Vec::len)
        {
            let steps = cycle.windows(2).map(|step| {
                let path = dependencies.get_mut(step[0]).unwrap().remove(step[1]).unwrap();
                format!("{} ({path})", step[0].strip_prefix(root).unwrap().display())
            });
            cycles.push(Vec::from_iter(steps).join(" -> "));
        }
        cycles
    }
}

/// The files from `start` back to `start`.
fn shortest_cycle<'a>(dependencies: &Dependencies<'a>, start: &'a Path) -> Option<Vec<&'a Path>> {
    let (mut seen, mut waiting) = (BTreeSet::new(), VecDeque::from([vec![start]]));
    while let Some(files) = waiting.pop_front() {
        for next in dependencies.get(files.last()?).into_iter().flat_map(BTreeMap::keys) {
            let longer = [&files[..], &[*next]].concat();
            if *next == start {
                return Some(longer);
            }
            waiting.extend(seen.insert(*next).then_some(longer));
        }
    }
    None
}

impl Module {
    fn import(&mut self, tree: &UseTree, mut path: Segments, is_private: bool) {
        let (name, alias) = match tree {
            UseTree::Path(next) => {
                path.push(next.ident.to_string());
                return self.import(&next.tree, path, is_private);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(tree, path.clone(), is_private));
            }
            UseTree::Name(it) => (it.ident.to_string(), None),
            UseTree::Rename(it) => (it.ident.to_string(), Some(it.rename.to_string())),
            UseTree::Glob(_) => ("*".into(), None),
        };
        path.extend(Some(name).filter(|name| name != "self"));
        self.mentions.extend(is_private.then(|| path.clone()));
        self.imports.extend(alias.or(path.last().cloned()).filter(|name| name != "*").map(|name| (name, path)));
    }

    /// It goes by tokens, so that it finds the paths in the arguments of macros too.
    fn scan(&mut self, tokens: TokenStream) {
        let mut punctuation = String::new();
        for token in tokens {
            match token {
                TokenTree::Punct(sign) => {
                    punctuation.push(sign.as_char());
                    continue;
                }
                TokenTree::Ident(name) => match self.mentions.last_mut() {
                    Some(path) if punctuation == "::" => path.push(name.to_string()),
                    // A field or a method.
                    _ if punctuation.ends_with('.') && !punctuation.ends_with("..") => {}
                    _ => self.mentions.push(vec![name.to_string()]),
                },
                TokenTree::Group(group) => self.scan(group.stream()),
                TokenTree::Literal(_) => {}
            }
            punctuation.clear();
        }
    }
}

fn is_for_tests(item: &impl ToTokens) -> bool {
    let attributes = |input: syn::parse::ParseStream| {
        let attributes = input.call(Attribute::parse_outer)?;
        input.parse::<TokenStream>().map(|_| attributes)
    };
    let attributes = syn::parse::Parser::parse2(attributes, item.to_token_stream()).unwrap();
    let is_test = |condition: syn::Ident| condition == "test";
    attributes.iter().any(|it| it.path().is_ident("cfg") && it.parse_args().is_ok_and(is_test))
}

/// The `src` folder of each crate.
fn sources() -> Vec<PathBuf> {
    let crates = fs::read_dir(in_project("crates")).unwrap().map(|entry| entry.unwrap().path());
    let mut sources = Vec::from_iter(crates.chain(["backends", ""].map(in_project)).map(|it| it.join("src")));
    sources.sort();
    sources
}

#[test]
fn no_file_of_a_crate_depends_on_itself_through_others() {
    let cycles = Vec::from_iter(sources().iter().flat_map(|source| Crate::read(source).cycles(&in_project(""))));
    assert!(cycles.is_empty(), "each of these lines is a cycle:\n{}", cycles.join("\n"));
}

#[test]
fn only_the_verbs_crate_names_rdma_sys() {
    let names_it = |source: &PathBuf| {
        let modules = Crate::read(source).0;
        let mut paths = modules.values().flat_map(|module| module.mentions.iter().chain(module.imports.values()));
        paths.any(|path| path.contains(&"rdma_sys".into()))
    };
    assert_eq!(Vec::from_iter(sources().into_iter().filter(names_it)), [in_project("crates/verbs/src")]);
}

#[test]
fn a_cycle_is_found_through_re_exports_and_macros_and_not_through_tests() {
    let cycles = |b: &str| {
        let folder = tempfile::tempdir().unwrap();
        let root = "mod a; mod b; pub use a::A; pub use b::B;";
        for (file, text) in [("lib.rs", root), ("a.rs", "use crate::B; pub struct A(B);"), ("b.rs", b)] {
            fs::write(folder.path().join(file), text).unwrap();
        }
        Crate::read(folder.path()).cycles(folder.path())
    };
    assert_eq!(cycles("use super::A;"), ["a.rs (crate::B) -> b.rs (super::A)"]);
    assert_eq!(cycles("use crate::a; fn f() { dbg!(a::A::new()); }"), ["a.rs (crate::B) -> b.rs (a::A::new)"]);
    assert_eq!(cycles("pub use crate::A; #[cfg(test)] mod tests { use crate::A; }"), [""; 0]);
}
