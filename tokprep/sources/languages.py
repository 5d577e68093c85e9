"""From the language code that a person types to the name that a corpus uses."""

from collections.abc import Collection
from difflib import get_close_matches

from tokprep.errors import TokprepError, few

# ISO 639-1 to ISO 639-3 and a script. Where a code covers several languages, it names the standard written one.
_USUAL = """
    af:afr_Latn am:amh_Ethi ar:arb_Arab as:asm_Beng ay:ayr_Latn az:azj_Latn ba:bak_Cyrl be:bel_Cyrl bg:bul_Cyrl
    bm:bam_Latn bn:ben_Beng bs:bos_Latn ca:cat_Latn cs:ces_Latn cy:cym_Latn da:dan_Latn de:deu_Latn el:ell_Grek
    en:eng_Latn eo:epo_Latn es:spa_Latn et:est_Latn eu:eus_Latn fa:pes_Arab ff:fuv_Latn fi:fin_Latn fj:fij_Latn
    fo:fao_Latn fr:fra_Latn ga:gle_Latn gd:gla_Latn gl:glg_Latn gn:grn_Latn gu:guj_Gujr ha:hau_Latn he:heb_Hebr
    hi:hin_Deva hr:hrv_Latn ht:hat_Latn hu:hun_Latn hy:hye_Armn id:ind_Latn ig:ibo_Latn is:isl_Latn it:ita_Latn
    ja:jpn_Jpan jv:jav_Latn ka:kat_Geor kk:kaz_Cyrl km:khm_Khmr kn:kan_Knda ko:kor_Hang ks:kas_Arab ku:kmr_Latn
    ky:kir_Cyrl lb:ltz_Latn lg:lug_Latn li:lim_Latn ln:lin_Latn lo:lao_Laoo lt:lit_Latn lv:lvs_Latn mg:plt_Latn
    mi:mri_Latn mk:mkd_Cyrl ml:mal_Mlym mn:khk_Cyrl mr:mar_Deva ms:zsm_Latn mt:mlt_Latn my:mya_Mymr nb:nob_Latn
    ne:npi_Deva nl:nld_Latn nn:nno_Latn no:nob_Latn ny:nya_Latn oc:oci_Latn om:gaz_Latn or:ory_Orya pa:pan_Guru
    pl:pol_Latn ps:pbt_Arab pt:por_Latn qu:quy_Latn rn:run_Latn ro:ron_Latn ru:rus_Cyrl rw:kin_Latn sc:srd_Latn
    sd:snd_Arab sg:sag_Latn si:sin_Sinh sk:slk_Latn sl:slv_Latn sm:smo_Latn sn:sna_Latn so:som_Latn sq:als_Latn
    sr:srp_Cyrl st:sot_Latn su:sun_Latn sv:swe_Latn sw:swh_Latn ta:tam_Taml te:tel_Telu tg:tgk_Cyrl th:tha_Thai
    ti:tir_Ethi tk:tuk_Latn tl:tgl_Latn tr:tur_Latn tt:tat_Cyrl tw:twi_Latn ug:uig_Arab uk:ukr_Cyrl ur:urd_Arab
    uz:uzn_Latn vi:vie_Latn wo:wol_Latn xh:xho_Latn yi:ydd_Hebr yo:yor_Latn zh:zho_Hans zu:zul_Latn
"""
_NAMES = {code: [name] for code, name in (pair.split(":") for pair in _USUAL.split())}
for _code, _other in {"zh": "cmn_Hani", "fa": "fas_Arab", "et": "ekk_Latn", "tl": "fil_Latn"}.items():
    _NAMES[_code].append(_other)  # as fineweb-2 has them


def config_for(lang: str, configs: Collection[str], corpus: str) -> str:
    """
    >>> config_for("zh", ["fra_Latn", "cmn_Hani"], "a corpus"), config_for("fra", ["fra_Latn"], "a corpus")
    ('cmn_Hani', 'fra_Latn')
    """
    by_case = {config.lower(): config for config in configs}
    names = [lang, *_NAMES.get(lang.lower(), [])]
    for name in names:
        if config := by_case.get(name.lower().replace("-", "_")) or by_case.get(name.lower()):
            return config
    scripts = [config for config in configs if config.rpartition("_")[0] == lang.lower()]
    if len(scripts) == 1:
        return scripts[0]
    near = scripts + [close for name in names for close in get_close_matches(name, configs, n=5, cutoff=0.3)]
    english = " For English, use source=fineweb." if "eng_Latn" in names else ""
    raise TokprepError(f"{corpus} has no lang={lang}. The nearest are: {few(dict.fromkeys(near or configs))}.{english}")
