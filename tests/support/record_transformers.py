"""Records what the installed transformers 5 calls each model's weights, in megatron_ext/models/hf_table.json.

    PYTHONPATH=tests python -m support.record_transformers

It builds every model class on the meta device, in versions 5 and 4.57, which takes about ten minutes.
models/hf_table.py and models/hf_rules.py explain the result.
"""

import json
import re
from collections import Counter, defaultdict
from pathlib import Path

import transformers
from transformers import conversion_mapping
from transformers.models.auto import modeling_auto

from megatron_ext.models import hf_rules, hf_sizes, hf_table
from megatron_ext.models.hf_rules import numberless
from support import architectures

TABLE = Path(hf_table.__file__).with_suffix(".json")
KINDS = {
    hf_table.BASE: modeling_auto.MODEL_MAPPING_NAMES,
    hf_table.CAUSAL: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "@seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "@backbone": modeling_auto.MODEL_FOR_BACKBONE_MAPPING_NAMES,
}
AUTO_CLASSES = dict(zip(("AutoModel", "AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoBackbone"), KINDS))
ACTIONS = {
    "MergeModulelist dim=0": hf_rules.STACK,
    "MergeModulelist dim=0, Concatenate dim=1": hf_rules.STACK,
    "Chunk dim=0": hf_rules.CHUNK,
    "Transpose dim0=1 dim1=2 check_dims=True": hf_rules.ORIENT,
}
PROJECTIONS = {"num_attention_heads": (".o_proj.weight", 1), "num_key_value_heads": (".k_proj.weight", 0)}


class Numbered(dict):
    """Gives each distinct value a number, so that the table holds it once."""

    def __call__(self, value):
        return self.setdefault(json.dumps(value), len(self))

    def values_in_order(self):
        return [json.loads(text) for text in self]


def described(operation):
    settings = [f"{key}={value}" for key, value in vars(operation).items() if type(value) is int or value]
    return " ".join([type(operation).__name__, *settings])


def action(transform):
    kind = type(transform).__name__
    if kind == "WeightRenaming":
        return hf_rules.RENAME
    if kind == "PrefixChange":
        is_level = transform.prefix_to_remove in ("vision_model", "text_model")
        return hf_rules.LEVEL if is_level else hf_rules.OLD_PREFIX
    if kind != "WeightConverter":
        return kind
    names = " and ".join(type(operation).__name__ for operation in transform.operations)
    return ACTIONS.get(", ".join(map(described, transform.operations)), names)


def patterns(transform):
    """The regular expressions of a transform's sources, in their order."""
    if hasattr(transform, "pattern"):
        return [transform.pattern.pattern]
    branches = re.split(r"\|?\(\?P<g(\d+)>", transform.compiled_sources.pattern)[1:]
    return [branch[:-1] for _, branch in sorted(zip(branches[::2], branches[1::2]))]


def rule(transform):
    if len(transform.source_patterns) > 1 and action(transform) == hf_rules.RENAME:  # it cannot be undone
        return [hf_rules.OLD_PREFIX, patterns(transform), [], [], transform.target_patterns]
    reverse = transform.reverse_transform()
    return [
        action(transform),
        patterns(transform),
        reverse.target_patterns,
        patterns(reverse),
        transform.target_patterns,
    ]


def own_shapes(model):
    inner = tuple(f"{path}." for path in model.inner)
    return {name: shape for name, shape in model.shapes.items() if not name.startswith(inner)}


def numbers_in(config, other, path=()):
    """Each number of a config and of those in it, in both builds."""
    for key, value in config.items():
        if type(value) is int:
            yield (*path, key), (value, other.get(key))
        elif isinstance(value, dict) and isinstance(other.get(key), dict):
            yield from numbers_in(value, other[key], (*path, key))


def telling_keys(model, other):
    """The keys that differ between the builds, in a way in which no other does."""
    numbers = dict(numbers_in(model.config, other.config))
    uses = Counter(numbers.values())
    keys = [path[0] for path, (old, new) in numbers.items() if len(path) == 1 and old != new and uses[old, new] == 1]
    return [key for key in keys if key in architectures.LAYER_COUNTS or architectures.SIZES.search(key)]


def sizes_that_follow(model, other):
    """For each key of the config, up to two sizes that equal it in both builds."""
    measured = [hf_sizes.measured(own_shapes(build)) for build in (model, other)]
    head_size = "head_dim" if model.config.get("head_dim") else hf_sizes.IMPLIED_HEAD_SIZE
    places = {key: list(measured[0]) for key in (*telling_keys(model, other), "id2label")}
    for key in places.keys() & architectures.LAYER_COUNTS:
        places[key] = [place for place in places[key] if place[0].endswith("#")]
    for heads, (ending, axis) in PROJECTIONS.items():
        places[f"{heads}*{head_size}"] = [
            (name, axis) for name, n in measured[0] if n == axis and name.endswith(ending)
        ]

    sizes = []
    for key, candidates in places.items():
        values = [hf_sizes.stated(build.config, key) for build in (model, other)]
        if key == "id2label" and values[0] == values[1]:
            continue
        fitting = [place for place in candidates if [build.get(place) for build in measured] == [{n} for n in values]]
        if not fitting and re.search("experts|moe", key):  # the second build may have too few layers for experts
            fitting = [place for place in candidates if "experts" in place[0] and measured[0][place] == {values[0]}]
            fitting = [place for place in fitting if place not in measured[1]]
        inputs = [place for place in fitting if place[1] == 1]  # they are less often fused or doubled than outputs
        sizes += [[*place, key] for place in dict.fromkeys((inputs or fitting)[:1] + fitting[-1:])]
    return sizes


def kind_of(model):
    for kind, names in KINDS.items():
        if names.get(model.model_type) == model.name:
            return kind
    return ""


def inner_of(model):
    """A model with its holder's config needs only its kind. One that the config chooses needs both."""
    inner = {}
    for path, (keys, child) in model.inner.items():
        if keys == "" and child.model_type == model.model_type:
            inner[path] = [kind_of(child) or child.name, keys]
        elif keys:
            inner[path] = [child.name + kind_of(child), keys]
        else:
            inner[path] = [child.name, keys]
    return inner


def forms_of(model, other, sizes):
    """The facts of a built class, and of those inside it."""
    form = {"prefix": model.prefix, "ties": model.ties, "inner": inner_of(model)}
    form["modules"] = " ".join(dict.fromkeys(name.partition(".")[0] for name in model.shapes))
    if other:
        form["sizes"] = [sizes(size) for size in sizes_that_follow(model, other)]
    forms = {}
    for path, (_, child) in model.inner.items():
        other_child = other.inner[path][1] if other and path in other.inner else None
        forms |= forms_of(child, other_child, sizes)
    return forms | {model.name: (model.model_type, form)}


def config_of(model):
    return model.config | {"architectures": [model.name]}


def misread(model, rules):
    names = [name for name in model.shapes if rules.loaded(name) != name]
    return list(dict.fromkeys(map(numberless, names)))


def overridden(model, other):
    """The keys that a class changes in the config of an inner model."""
    changed = set()
    for build in filter(None, (model, other)):
        for misfit in hf_sizes.misfits(hf_table.parts(config_of(build)), build.shapes):
            changed.add((misfit.part.path, misfit.size.keys))
    return sorted(changed)


def flat_towers(rules, old_model):
    """Without a model of version 4 to show a level, a tower has none."""
    old_names = {rules.loaded(name): name for name in old_model.shapes} if old_model else {}
    flat = []
    for level in rules.renamings:
        if level.action != hf_rules.LEVEL:
            continue
        inside = [old for new, old in old_names.items() if new.startswith(level.path)]
        if not any(level.find(level.disk, old) for old in inside):
            flat.append(level.path)
    return flat


def type_facts(model_type, types_in_4):
    facts = {kind: names[model_type] for kind, names in KINDS.items() if model_type in names}
    facts = {kind: name if isinstance(name, str) else name[0] for kind, name in facts.items()}
    flags = {"tied": architectures.ties_by_default(model_type), "in_4": model_type in types_in_4}
    return facts | {name: 1 for name, is_so in flags.items() if is_so}


def write(forms, sizes, types_in_4):
    rules = Numbered()
    mapping = conversion_mapping._build_checkpoint_conversion_mapping()
    rules_of = {key: [rules(rule(transform)) for transform in mapping[key]] for key in sorted(mapping)}
    distinct_forms = Numbered()
    classes = defaultdict(dict)
    for name, (model_type, form) in sorted(forms.items()):
        classes[model_type][name] = distinct_forms({key: value for key, value in form.items() if value})
    for model_type in KINDS[hf_table.BASE]:  # some types have only the classes of another
        classes.setdefault(model_type, {})
    table = {
        "types": {name: type_facts(name, types_in_4) | {"classes": classes[name]} for name in sorted(classes)},
        "forms": distinct_forms.values_in_order(),
        "sizes": sizes.values_in_order(),
        "rules_of": rules_of,
        "rules": rules.values_in_order(),
    }
    sections = [f'"version":"{transformers.__version__}"']
    for name, section in table.items():
        if isinstance(section, dict):
            rows = ",\n".join(f'"{key}":{compact(value)}' for key, value in section.items())
            sections.append(f'"{name}":{{\n{rows}\n}}')
        else:
            rows = ",\n".join(map(compact, section))
            sections.append(f'"{name}":[\n{rows}\n]')
    TABLE.write_text("{" + ",\n".join(sections) + "}\n")
    for cached in (hf_table.facts, hf_table.class_named, hf_table._types_by_class):
        cached.cache_clear()


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def record(surveyed, surveyed_in_4):
    """The rules are tried on the names, so the table is written twice."""
    types_in_4 = frozenset(found.model_type for found in surveyed_in_4)
    types_in_4 |= {found.model.model_type for found in surveyed_in_4 if found.model}
    sizes = Numbered()
    forms = {}
    for found in surveyed:
        inner = {path: [AUTO_CLASSES.get(name, name), key] for path, (name, key) in found.inner.items()}
        forms.setdefault(found.name, (found.model_type, {"prefix": found.prefix, "ties": found.ties, "inner": inner}))
        if found.model:
            for name, (model_type, form) in forms_of(found.model, found.other, sizes).items():
                known = forms[name][1] if name in forms else {}
                if "modules" not in known or (name == found.name and (form.get("sizes") or not known.get("sizes"))):
                    forms[name] = (model_type, form)
    write(forms, sizes, types_in_4)

    old_models = {found.name: found.model for found in surveyed_in_4}
    for model, other in ((found.model, found.other) for found in surveyed if found.model):
        forms[model.name][1]["overridden"] = overridden(model, other)
        rules = hf_rules.Rules(hf_table.parts(config_of(model)))
        forms[model.name][1]["misread"] = misread(model, rules)
        forms[model.name][1]["flat"] = flat_towers(rules, old_models.get(model.name))
    write(forms, sizes, types_in_4)


if __name__ == "__main__":
    record(architectures.survey(), architectures.survey_in_4())
