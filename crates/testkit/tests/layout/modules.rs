//! Finds sibling modules that need each other. A module counts with all that is inside it, and may use its parent's
//! own items. Tests, and paths inside a macro's arguments, are not looked at.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Attribute, Item, ItemUse, UseTree};

/// A path as its segments. A module's name is its path from the crate's root.
type Name = Vec<String>;

/// Ends the search where imports lead to each other, as two globs can.
const LONGEST_IMPORT_CHAIN: u8 = 6;

#[derive(Default)]
struct Module {
    declared: BTreeSet<String>,
    imports: BTreeMap<String, Name>,
    globs: Vec<Name>,
    mentions: Vec<Name>,
}

impl Module {
    fn import(&mut self, prefix: &[String], tree: &UseTree) {
        let with = |last: &syn::Ident| [prefix, &[last.to_string()]].concat();
        let (alias, path) = match tree {
            UseTree::Path(step) => return self.import(&with(&step.ident), &step.tree),
            UseTree::Group(group) => return group.items.iter().for_each(|tree| self.import(prefix, tree)),
            UseTree::Glob(_) => return self.globs.push(prefix.to_vec()),
            UseTree::Name(name) if name.ident == "self" => (prefix[prefix.len() - 1].clone(), prefix.to_vec()),
            UseTree::Name(name) => (name.ident.to_string(), with(&name.ident)),
            UseTree::Rename(name) => (name.rename.to_string(), with(&name.ident)),
        };
        self.imports.insert(alias, path);
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.import(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.mentions.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes
        .iter()
        .any(|one| one.path().is_ident("cfg") && one.parse_args().is_ok_and(|word: syn::Ident| word == "test"))
}

fn declared_by(item: &Item) -> Vec<String> {
    match item {
        Item::Const(syn::ItemConst { ident, .. })
        | Item::Enum(syn::ItemEnum { ident, .. })
        | Item::Fn(syn::ItemFn { sig: syn::Signature { ident, .. }, .. })
        | Item::Static(syn::ItemStatic { ident, .. })
        | Item::Struct(syn::ItemStruct { ident, .. })
        | Item::Trait(syn::ItemTrait { ident, .. })
        | Item::Type(syn::ItemType { ident, .. }) => vec![ident.to_string()],
        // Any word in a macro's call may be the name of something that it declares.
        Item::Macro(call) => call.mac.tokens.clone().into_iter().map(|token| token.to_string()).collect(),
        _ => Vec::new(),
    }
}

fn parse(file: &Path) -> Vec<Item> {
    syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap().items
}

#[derive(Default)]
struct Modules(BTreeMap<Name, Module>);

impl Modules {
    fn load(&mut self, name: Name, folder: &Path, items: Vec<Item>) {
        let mut module = Module::default();
        for item in items {
            match item {
                Item::Mod(child) if is_for_tests(&child.attrs) => {}
                Item::Mod(child) => {
                    let folder = folder.join(child.ident.to_string());
                    let file = Some(folder.with_extension("rs")).filter(|file| file.exists());
                    let items = match child.content {
                        Some((_, items)) => items,
                        None => parse(&file.unwrap_or(folder.join("mod.rs"))),
                    };
                    self.load([name.clone(), vec![child.ident.to_string()]].concat(), &folder, items);
                }
                item => {
                    module.declared.extend(declared_by(&item));
                    module.visit_item(&item);
                }
            }
        }
        self.0.insert(name, module);
    }

    /// The module that declares what `path` means inside `from`, if that is in this crate.
    fn resolve(&self, from: &[String], path: &[String], chain: u8) -> Option<Name> {
        let Some((first, rest)) = path.split_first() else { return Some(from.to_vec()) };
        let child = [from, &path[..1]].concat();
        let next = match first.as_str() {
            "crate" => &[],
            "self" => from,
            "super" => from.split_last()?.1,
            _ if self.0.contains_key(&child) => &child,
            _ => {
                let module = &self.0[from];
                let through =
                    |start: &[String], rest| self.resolve(from, &[start, rest].concat(), chain.checked_sub(1)?);
                return match module.imports.get(first) {
                    Some(import) => through(import, rest),
                    None if module.declared.contains(first) => Some(from.to_vec()),
                    None => module.globs.iter().find_map(|glob| through(glob, path)),
                };
            }
        };
        self.resolve(next, rest, chain)
    }
}

/// A line for each group of siblings in a circle, with a path for each step between them.
pub fn circles(root: &Path) -> Vec<String> {
    let mut modules = Modules::default();
    modules.load(Vec::new(), root.parent().unwrap(), parse(root));
    let mut steps = BTreeMap::new();
    for (name, module) in &modules.0 {
        for path in module.imports.values().chain(&module.globs).chain(&module.mentions) {
            let Some(target) = modules.resolve(name, path, LONGEST_IMPORT_CHAIN) else { continue };
            let Some(fork) = name.iter().zip(&target).position(|(ours, theirs)| ours != theirs) else { continue };
            let step = (name[..=fork].join("::"), target[..=fork].join("::"));
            steps.entry(step).or_insert_with(|| format!("{} uses {}", name.join("::"), path.join("::")));
        }
    }
    let reach = |start: &String| {
        let (mut reached, mut waiting) = (BTreeSet::new(), vec![start.clone()]);
        while let Some(module) = waiting.pop() {
            let onward = steps.keys().filter(|(from, _)| *from == module).map(|(_, to)| to.clone());
            waiting.extend(onward.filter(|to| reached.insert(to.clone())));
        }
        reached
    };
    // Modules in one circle all reach the same modules.
    let mut circles = BTreeMap::<_, String>::new();
    for ((from, to), why) in &steps {
        let reached = reach(to);
        if reached.contains(from) {
            *circles.entry(reached).or_insert(format!("in {}:", root.display())) +=
                &format!("\n    {from} -> {to}: {why}");
        }
    }
    circles.into_values().collect()
}
